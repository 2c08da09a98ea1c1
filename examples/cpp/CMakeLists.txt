# cmake -S examples/cpp -B build-example -DCMAKE_PREFIX_PATH=<where nybl is installed>
cmake_minimum_required(VERSION 3.22)
project(nybl_example LANGUAGES CXX)

if(NOT TARGET nybl::nybl)
  find_package(nybl 0.1 REQUIRED)
endif()

add_executable(mxfp4_gemm mxfp4_gemm.cpp)
target_link_libraries(mxfp4_gemm PRIVATE nybl::nybl)
