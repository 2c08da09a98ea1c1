find_program(NYBL_OBJDUMP llvm-objdump-22)
find_program(NYBL_READELF llvm-readelf-22)
find_path(NYBL_HIP_HEADERS hip/hip_runtime_api.h)
if(NOT (TARGET nybl_gfx950_kernels AND NYBL_OBJDUMP AND NYBL_READELF AND NYBL_HIP_HEADERS))
  add_test(NAME gfx950 COMMAND ${CMAKE_COMMAND} -E echo
           "Skipped: needs NYBL_GFX950, clang-22, lld-22, llvm-22 and libamdhip64-dev")
  set_tests_properties(gfx950 PROPERTIES LABELS gfx950 SKIP_REGULAR_EXPRESSION "Skipped")
  return()
endif()

# It has the real library's name, so whatever links it or finds it first loads it in that one's place.
add_library(hip_double SHARED hip_double.cpp ${PROJECT_SOURCE_DIR}/support/floats.cpp
  emulator/code_object.cpp emulator/instruction.cpp emulator/lds.cpp emulator/loads.cpp
  emulator/matrix.cpp emulator/memory.cpp emulator/scalar.cpp emulator/vector.cpp emulator/wave.cpp
  emulator/workgroup.cpp)
set_target_properties(hip_double PROPERTIES
  OUTPUT_NAME amdhip64 SOVERSION 7 CXX_VISIBILITY_PRESET default)
target_include_directories(hip_double PUBLIC . PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_include_directories(hip_double SYSTEM PUBLIC ${NYBL_HIP_HEADERS})
target_compile_definitions(hip_double PUBLIC __HIP_PLATFORM_AMD__
  PRIVATE NYBL_OBJDUMP="${NYBL_OBJDUMP}" NYBL_READELF="${NYBL_READELF}")
target_compile_options(hip_double PRIVATE -O2 -fno-semantic-interposition)

set(sources backend_test.cpp code_object_test.cpp convert_test.cpp emulator_test.cpp
  float_test.cpp gemm_test.cpp hip_header_test.cpp schedule_test.cpp)
add_executable(gfx950_test harness.cpp ${sources})
set_source_files_properties(${sources} PROPERTIES COMPILE_OPTIONS -O0)  # The emulator does the work.
target_compile_definitions(gfx950_test PRIVATE NYBL_HSACO_DIR="${PROJECT_BINARY_DIR}/src/gfx950")
target_link_libraries(gfx950_test PRIVATE hip_double nybl_test_support GTest::gmock_main ${CMAKE_DL_LIBS})

# One process for all, since each would disassemble the kernels anew.
add_test(NAME gfx950 COMMAND gfx950_test --gtest_brief=1)
set_tests_properties(gfx950 PROPERTIES LABELS gfx950 ENVIRONMENT OMP_NUM_THREADS=1)

# The command that owners of the card run, at a size that suits the emulator.
function(add_command_test name expected)
  add_test(NAME gfx950_${name} COMMAND nybl_command ${ARGN})
  set_tests_properties(gfx950_${name} PROPERTIES LABELS gfx950 PASS_REGULAR_EXPRESSION "${expected}"
    ENVIRONMENT LD_LIBRARY_PATH=$<TARGET_FILE_DIR:hip_double>)
endfunction()
if(TARGET nybl_command)
  add_command_test(info "emulated gfx950; emulator-verified, never run on AMD hardware" info)
  add_command_test(command "rocm:0.*passed: largest difference 0 .* on 2880 of 2880 outputs.*TFLOP"
    gemm --device rocm --shape 40 72 544 --iterations 1 --warmup 0 --warm)
  add_command_test(floats "rocm:0.*passed"
    gemm --device rocm --x bf16 --w mxfp4 --shape 3 72 544 --iterations 0)
endif()
