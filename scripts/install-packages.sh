#!/usr/bin/env bash
# Installs the Debian or Ubuntu packages of the named groups, unless their tools are there already.
set -euo pipefail

python=${PYTHON:-python3}
missing=()

# need PACKAGE PROBE...: the package is missing if the probe fails.
need() {
  "${@:2}" >/dev/null 2>&1 || missing+=("$1")
}

has_header() {
  printf '#if !__has_include(<%s>)\n#error\n#endif\n' "$1" | "${CXX:-c++}" -E -x c++ -
}

has_python_headers() {
  test -e "$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h"
}

for group in "$@"; do
  case $group in
    build)
      need g++ command -v "${CXX:-c++}"
      need make command -v make
      need cmake command -v cmake
      need ninja-build command -v ninja
      need libcli11-dev has_header CLI/CLI.hpp
      need libfmt-dev has_header fmt/format.h
      need nlohmann-json3-dev has_header nlohmann/json.hpp
      ;;
    test)
      need libgtest-dev has_header gtest/gtest.h
      need libgmock-dev has_header gmock/gmock.h
      need python3-dev has_python_headers
      ;;
    venv)
      need python3-venv "$python" -c 'import ensurepip'
      ;;
    cache)
      need ccache command -v ccache
      ;;
    gfx950)
      need clang-22 command -v clang-22
      need lld-22 command -v ld.lld-22
      need llvm-22 command -v llvm-objdump-22
      need libamdhip64-dev has_header hip/hip_runtime_api.h
      ;;
    lint)
      need git command -v git
      need clang-format-14 command -v clang-format-14
      need clang-tidy-14 command -v clang-tidy-14
      need libomp-14-dev compgen -G '/usr/lib/llvm-14/lib/clang/*/include/omp.h'
      need shellcheck command -v shellcheck
      ;;
    slow)
      need git command -v git
      need libsimde-dev has_header simde/x86/avx512.h
      need g++-aarch64-linux-gnu command -v aarch64-linux-gnu-g++
      need qemu-user command -v qemu-aarch64
      need googletest test -e /usr/src/googletest/CMakeLists.txt
      ;;
    *)
      echo "$0: there is no group named $group" >&2
      exit 2
      ;;
  esac
done
((${#missing[@]} > 0)) || exit 0

install="apt-get update && apt-get install -y --no-install-recommends ${missing[*]}"
if ! command -v apt-get >/dev/null; then
  echo "Install your system's equivalents of these Debian packages: ${missing[*]}" >&2
  exit 1
elif ((EUID == 0)); then
  DEBIAN_FRONTEND=noninteractive sh -c "$install"
elif sudo -n true 2>/dev/null; then
  sudo DEBIAN_FRONTEND=noninteractive sh -c "$install"
else
  printf "Some packages are missing. Install them with:\n  sudo sh -c '%s'\n" "$install" >&2
  exit 1
fi
