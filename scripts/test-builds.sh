#!/usr/bin/env bash
# Runs the CPU tests in other builds: all of them, or those named (sanitize, simde, arm).
set -euo pipefail
cd "$(dirname "$0")/.."

# What an emulator has time for.
quick_tests='-DNYBL_CPU_API_FILTER=Sanitize*/cpu:GemmEdges.KTail/cpu:Scales*/cpu:*Random*/cpu'

# build_and_test CTEST_LABEL CMAKE_OPTIONS...
build_and_test() {
  cmake -S . -B "$folder" --log-level=WARNING -DNYBL_TESTS=ON -DNYBL_CLI=OFF -DNYBL_CUDA=OFF \
    -DNYBL_GFX950=OFF "${@:2}"
  cmake --build "$folder" --target nybl_api_tests nybl_cpu_tests
  ctest --test-dir "$folder" --label-regex "$1" --parallel "${JOBS:-$(nproc)}" \
    --output-on-failure --no-tests=error
}

test_sanitize() {
  build_and_test 'portable|avx|amx|neon' -DCMAKE_CXX_FLAGS_RELEASE='-O1 -g1' \
    -DCMAKE_CXX_FLAGS='-fsanitize=address,undefined -fno-sanitize-recover=all'
}

test_simde() {
  # shellcheck disable=SC2086  # With the main build's flags, most objects come from ccache.
  build_and_test 'avx512|amx' -DNYBL_CPU_SIMDE=ON "$quick_tests" ${CMAKE_FLAGS:-} -DNYBL_CUDA=OFF
}

test_arm() {
  local toolchain=-DCMAKE_TOOLCHAIN_FILE=$PWD/tests/cpu/aarch64.cmake gtest=$PWD/$folder/googletest
  cmake -S /usr/src/googletest -B "$gtest/build" --log-level=WARNING "$toolchain" \
    -DBUILD_GMOCK=OFF -DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DCMAKE_INSTALL_PREFIX="$gtest"
  cmake --build "$gtest/build" --target install >/dev/null
  build_and_test neon "$toolchain" -DCMAKE_PREFIX_PATH="$gtest" "$quick_tests"
}

(($# > 0)) || set -- sanitize simde arm
for name in "$@"; do
  echo "== $name"
  folder=${BUILD:-build}-$name
  "test_$name"
done
