find_package(fmt REQUIRED)
find_package(CLI11 REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

add_executable(nybl_cpu_benchmark main.cpp contender.cpp formats.cpp host.cpp layers.cpp
                                  torch_rival.cpp workloads.cpp)
target_link_libraries(nybl_cpu_benchmark PRIVATE nybl_support CLI11::CLI11 fmt::fmt
                                                 OpenMP::OpenMP_CXX)
target_compile_definitions(nybl_cpu_benchmark
                           PRIVATE NYBL_TORCH_RIVAL="${CMAKE_CURRENT_SOURCE_DIR}/torch_rival.py")
set_source_files_properties(host.cpp PROPERTIES COMPILE_OPTIONS "-O3;-march=native")

# ggml is optional: point CMAKE_INCLUDE_PATH and CMAKE_LIBRARY_PATH at a build for this host.
find_path(GGML_INCLUDE_DIR ggml-cpu.h)
find_library(GGML_BASE_LIBRARY ggml-base)
find_library(GGML_CPU_LIBRARY ggml-cpu)
if(GGML_INCLUDE_DIR AND GGML_BASE_LIBRARY AND GGML_CPU_LIBRARY)
  target_sources(nybl_cpu_benchmark PRIVATE ggml_rival.cpp)
  target_compile_definitions(nybl_cpu_benchmark PRIVATE NYBL_HAS_GGML)
  target_include_directories(nybl_cpu_benchmark SYSTEM PRIVATE ${GGML_INCLUDE_DIR})
  target_link_libraries(nybl_cpu_benchmark PRIVATE ${GGML_CPU_LIBRARY} ${GGML_BASE_LIBRARY})
endif()
