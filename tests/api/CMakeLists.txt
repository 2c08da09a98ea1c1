add_executable(nybl_api_tests
  activation_test.cpp claimed_tiles_test.cpp devices_test.cpp errors_test.cpp explain_test.cpp
  feed_forward_test.cpp formats_test.cpp fp8_tier_test.cpp fused_layer_test.cpp
  gemm_edges_test.cpp gemm_list_test.cpp gemm_test.cpp grouped_gemm_test.cpp
  models_test.cpp overlap_test.cpp promises_test.cpp reference_test.cpp route_test.cpp
  sanitize_test.cpp scaled_errors_test.cpp scaled_feed_forward_test.cpp scaled_formats_test.cpp
  scaled_gemm_test.cpp scaled_rules_test.cpp scales_test.cpp tuning_test.cpp
  unpacked_weights_test.cpp)
target_link_libraries(nybl_api_tests PRIVATE nybl_test_support GTest::gtest_main)

# tests/cpu runs */cpu, once for each instruction set.
add_test(NAME api COMMAND nybl_api_tests --gtest_filter=-*/cuda:*/cpu --gtest_brief=1)
add_test(NAME api_cuda COMMAND nybl_api_tests --gtest_filter=*/cuda --gtest_brief=1)
set_tests_properties(api_cuda PROPERTIES LABELS gpu SKIP_REGULAR_EXPRESSION "PASSED  . 0 tests")
