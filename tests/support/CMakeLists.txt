find_package(OpenMP REQUIRED COMPONENTS CXX)

add_library(nybl_test_support STATIC
  case.cpp compare.cpp device_test.cpp feed_forward_case.cpp gemm_case.cpp guarded_memory.cpp
  list_case.cpp pairings.cpp test_matrix.cpp test_tensor.cpp)
target_include_directories(nybl_test_support PUBLIC ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(nybl_test_support PUBLIC nybl_support GTest::gtest OpenMP::OpenMP_CXX)
# Compiling these takes longer than running them.
target_compile_options(nybl_test_support PUBLIC -O1)
