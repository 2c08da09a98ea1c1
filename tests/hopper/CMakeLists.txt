# The Hopper back end's host arithmetic, which needs neither CUDA nor a GPU.
set(planner candidates.cpp estimate.cpp fusion.cpp plan.cpp pipeline_size.cpp)
list(TRANSFORM planner PREPEND ${PROJECT_SOURCE_DIR}/src/hopper/plan/)
add_executable(nybl_hopper_tests
  encode_test.cpp fusion_test.cpp packed_layout_test.cpp plan_test.cpp schedule_test.cpp ${planner})
target_include_directories(nybl_hopper_tests PRIVATE
  ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(nybl_hopper_tests PRIVATE GTest::gtest_main)
add_test(NAME hopper_host COMMAND nybl_hopper_tests)

# Device code, with stand-ins for its PTX.
add_executable(nybl_hopper_decoder_tests decoder_test.cpp)
target_include_directories(nybl_hopper_decoder_tests PRIVATE on_host ${PROJECT_SOURCE_DIR}/src)
target_compile_options(nybl_hopper_decoder_tests PRIVATE -Wno-unknown-pragmas -fno-strict-aliasing)
target_link_libraries(nybl_hopper_decoder_tests PRIVATE nybl GTest::gtest_main)
add_test(NAME hopper_decoders COMMAND nybl_hopper_decoder_tests)

if(NOT NYBL_HAS_HOPPER)
  add_test(NAME hopper_launch COMMAND ${CMAKE_COMMAND} -E echo "Skipped: needs nvcc")
  set_tests_properties(hopper_launch PROPERTIES SKIP_REGULAR_EXPRESSION "Skipped")
  return()
endif()

# The library's own objects, but with the shared CUDA runtime, whose functions a program can replace.
add_executable(nybl_hopper_launch_tests cuda_double.cpp launch_test.cpp
  $<TARGET_OBJECTS:nybl> $<TARGET_OBJECTS:nybl_cpu_kernels> $<TARGET_OBJECTS:nybl_hopper>)
target_include_directories(nybl_hopper_launch_tests PRIVATE ${PROJECT_SOURCE_DIR}/include)
find_package(OpenMP REQUIRED COMPONENTS CXX)
target_link_libraries(nybl_hopper_launch_tests PRIVATE
  CUDA::cudart GTest::gmock_main OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
add_test(NAME hopper_launch COMMAND nybl_hopper_launch_tests)
