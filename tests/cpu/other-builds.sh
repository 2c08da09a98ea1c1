#!/usr/bin/env bash
# Runs the CPU tests in builds of their own, in folders named $BUILD-<kind>.
#   sanitize  AddressSanitizer and UBSan, on every instruction set of this processor
#   arm       NEON, cross-compiled and run under qemu-user
#   simde     AVX-512 through SIMDe; left out by default where the processor has the real thing
set -euo pipefail
cd "$(dirname "$0")/../.."
build=${BUILD:-build}
jobs=${JOBS:-$(nproc)}

# Emulation leaves out the tests whose only point is their size.
small_tests='*/cpu-*IronShapes*:*SplitKBounds*:*AllTokensToOneExpert*:*CutlassShapes*:*MoreTiles*'

# The kind, the CTest label, then arguments for CMake.
build_and_test() {
  local folder=$build-$1 label=$2
  shift 2
  cmake -S . -B "$folder" -DNYBL_TESTS=ON -DNYBL_CUDA=OFF -DNYBL_GFX950=OFF -DNYBL_CLI=OFF "$@"
  cmake --build "$folder" --parallel "$jobs" --target nybl_cpu_tests nybl_api_tests
  ctest --test-dir "$folder" -L "$label" --parallel "$jobs" --output-on-failure --no-tests=error
}

sanitize() {
  build_and_test sanitize cpu -DCMAKE_CXX_FLAGS_RELEASE=-O1 \
    -DCMAKE_CXX_FLAGS="-g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
}

simde() {
  build_and_test simde avx512 -DNYBL_CPU_SIMDE=ON -DNYBL_CPU_API_FILTER="$small_tests"
}

arm() {
  local toolchain=$PWD/tests/cpu/aarch64.cmake gtest
  gtest=$(realpath -m "$build-arm/googletest")
  cmake -S /usr/src/googletest -B "$gtest/build" --toolchain "$toolchain" -DBUILD_GMOCK=OFF \
    -DCMAKE_INSTALL_PREFIX="$gtest" -DCMAKE_INSTALL_LIBDIR=lib
  cmake --build "$gtest/build" --parallel "$jobs" --target install
  build_and_test arm neon --toolchain "$toolchain" -DGTest_DIR="$gtest/lib/cmake/GTest" \
    -DCMAKE_CXX_FLAGS_RELEASE=-O1 -DNYBL_CPU_API_FILTER="$small_tests"
}

if (($# == 0)); then
  set -- sanitize arm
  grep -qw avx512_vnni /proc/cpuinfo || set -- "$@" simde
fi
for kind; do
  case $kind in
    sanitize | simde | arm) "$kind" ;;
    *) echo "usage: $0 [sanitize] [arm] [simde]" >&2 && exit 2 ;;
  esac
done
