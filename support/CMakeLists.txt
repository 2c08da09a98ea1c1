# What the command, the tests and the benchmarks need around the library. Never installed.
add_library(nybl_support STATIC device.cpp floats.cpp format.cpp hip_runtime.cpp host_runtime.cpp
                                matrix.cpp models.cpp random.cpp router.cpp tensors.cpp)
target_include_directories(nybl_support PUBLIC ${PROJECT_SOURCE_DIR} PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(nybl_support PUBLIC nybl::nybl PRIVATE ${CMAKE_DL_LIBS})

if(NYBL_HAS_HOPPER)
  target_sources(nybl_support PRIVATE cuda_runtime.cpp)
  target_compile_definitions(nybl_support PRIVATE NYBL_HAS_HOPPER)
  target_link_libraries(nybl_support PRIVATE CUDA::cudart_static)
endif()
