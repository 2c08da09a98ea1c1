add_executable(nybl_cpu_tests bf16_test.cpp fixture.cpp folded_test.cpp kernels_test.cpp
                              scaled_fixture.cpp scaled_test.cpp select_test.cpp threads_test.cpp)
target_link_libraries(nybl_cpu_tests PRIVATE nybl_test_support GTest::gtest_main)

set(NYBL_CPU_API_FILTER "*/cpu" CACHE STRING "The API tests that each instruction set runs")

# Every instruction set takes the same tests. One that the processor lacks is reported as skipped.
get_target_property(instruction_sets nybl_cpu_kernels NYBL_INSTRUCTION_SETS)
foreach(isa IN LISTS instruction_sets)
  add_test(NAME cpu_${isa}_kernels
           COMMAND nybl_cpu_tests --gtest_filter=-CpuSelect.* --gtest_brief=1)
  add_test(NAME cpu_${isa}_api
           COMMAND nybl_api_tests --gtest_filter=${NYBL_CPU_API_FILTER} --gtest_brief=1)
  # Spinning threads would starve the tests that run beside these.
  set_tests_properties(cpu_${isa}_kernels cpu_${isa}_api PROPERTIES
    ENVIRONMENT "NYBL_CPU_ISA=${isa};OMP_WAIT_POLICY=passive"
    LABELS "cpu;${isa}"
    SKIP_REGULAR_EXPRESSION "NYBL_CPU_ISA: expected an instruction set")
endforeach()

add_test(NAME cpu_unknown_set COMMAND nybl_cpu_tests --gtest_filter=CpuSelect.AnUnknownSet*)
set_tests_properties(cpu_unknown_set PROPERTIES ENVIRONMENT NYBL_CPU_ISA=mmx LABELS cpu)
add_test(NAME cpu_amx_refused COMMAND nybl_cpu_tests --gtest_filter=CpuSelect.*RefusesAmx*)
set_tests_properties(cpu_amx_refused PROPERTIES ENVIRONMENT NYBL_CPU_ISA= LABELS cpu)

# The linker keeps one copy of a weak function, and might keep the one that needs AVX-512.
add_test(NAME cpu_kernels_share_no_code
         COMMAND ${CMAKE_NM} --demangle --defined-only $<TARGET_OBJECTS:nybl_cpu_kernels>
         COMMAND_EXPAND_LISTS)
set_tests_properties(cpu_kernels_share_no_code PROPERTIES
  FAIL_REGULAR_EXPRESSION "[0-9a-f] [TW] " LABELS cpu)
