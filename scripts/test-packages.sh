#!/usr/bin/env bash
# Installs nybl in each way that a user can, and runs an example against it from another folder.
set -euo pipefail
cd "$(dirname "$0")/.."

root=$PWD
build=${BUILD:-build}
python=$(scripts/find-python.sh all)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset PYTHONPATH

test_cmake_package() {
  echo "== find_package(nybl)"
  cmake --install "$build" --prefix "$scratch/prefix" >/dev/null
  "$scratch/prefix/bin/nybl" gemm --shape 3 64 96 --iterations 0
  cmake -S examples/cpp -B "$scratch/example" -DCMAKE_PREFIX_PATH="$scratch/prefix" >/dev/null
  cmake --build "$scratch/example"
  "$scratch/example/mxfp4_gemm"
}

# A new environment without nybl. It borrows torch and pip, which spares gigabytes of downloads.
make_environment() {
  local packages='import sysconfig; print(sysconfig.get_path("purelib"))'
  rm -rf "$scratch/env"
  "$python" -m venv --without-pip "$scratch/env"
  "$python" -c 'import sys; print(*(p for p in sys.path if p.endswith("-packages")), sep="\n")' \
    >"$("$scratch/env/bin/python" -c "$packages")/borrowed.pth"
}

# test_install HAS_HOPPER PIP_ARGUMENTS...
test_install() (
  echo "== pip install ${*:2} (Hopper back end: $1)"
  make_environment
  cd "$scratch"
  env/bin/python -m pip install --quiet "${@:2}"
  awk '/^```python/ { on = 1; next } on && /^```/ { exit } on' "$root/README.md" >example.py
  cat >>example.py <<PYTHON
assert nybl.__file__.startswith("$scratch/env/"), nybl.__file__
assert {backend.name: backend.built for backend in nybl.backends()}["hopper"] == $1
from importlib.metadata import distribution
assert [callable(plugin.load()) for plugin in distribution("nybl").entry_points] == [True, True]
PYTHON
  env/bin/python example.py
)

# test_python_packages HAS_HOPPER PIP_ARGUMENTS_FOR_GIT...
test_python_packages() {
  # With the main build's flags, depth of folder and name of compiler (Python would say g++), its
  # objects come from ccache.
  local options=(--config-settings=build-dir=build-wheel)
  local -x CMAKE_ARGS=${CMAKE_FLAGS:-} CXX=${CXX:-c++}
  rm -rf build-wheel "$scratch/wheels"
  "$python" -m pip wheel --quiet --no-deps --no-build-isolation "${options[@]}" \
    --wheel-dir "$scratch/wheels" .
  test_install "$1" "$scratch"/wheels/nybl-*.whl
  test_install "$1" "${options[@]}" "${@:2}" "git+file://$root"
}

test_cmake_package
if "$build/nybl" info | grep '^hopper' | grep -qv 'not built'; then
  test_python_packages True --no-build-isolation
fi
# CMake finds nvcc even off the PATH, unless it is told of a compiler that does not exist.
CUDACXX=/no/nvcc test_python_packages False
