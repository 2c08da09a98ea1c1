# The Hopper back end's host arithmetic, which needs neither CUDA nor a GPU.
add_executable(nybl_hopper_tests packed_layout_test.cpp plan_test.cpp schedule_test.cpp
  ${PROJECT_SOURCE_DIR}/src/hopper/gemm/estimate.cpp ${PROJECT_SOURCE_DIR}/src/hopper/gemm/plan.cpp)
target_include_directories(nybl_hopper_tests PRIVATE
  ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(nybl_hopper_tests PRIVATE GTest::gtest_main)
add_test(NAME hopper_host COMMAND nybl_hopper_tests)
