option(NYBL_CPU_SIMDE "Emulate AVX-512 and AMX, to test their kernels on any processor" OFF)

find_package(OpenMP REQUIRED COMPONENTS CXX)
target_link_libraries(nybl PRIVATE OpenMP::OpenMP_CXX)

target_sources(nybl PRIVATE
  backend.cpp experts.cpp gemm.cpp pack.cpp plan.cpp plane.cpp quantize.cpp route.cpp
  rows.cpp select.cpp slabs.cpp tile.cpp)

add_library(nybl_cpu_kernels OBJECT)
target_include_directories(nybl_cpu_kernels PRIVATE ${PROJECT_SOURCE_DIR}/include ..)
# Always optimised, so that no shared inline function is emitted with one set's instructions. Only
# the multiply-adds that the source spells out are fused, so that every tile size rounds alike.
target_compile_options(nybl_cpu_kernels PRIVATE -O3 -ffp-contract=off -fno-trapping-math)
target_sources(nybl PRIVATE $<TARGET_OBJECTS:nybl_cpu_kernels>)

function(nybl_add_instruction_set name)
  target_sources(nybl_cpu_kernels PRIVATE isa/${name}.cpp)
  set_source_files_properties(isa/${name}.cpp PROPERTIES COMPILE_OPTIONS "${ARGN}")
  set_property(TARGET nybl_cpu_kernels APPEND PROPERTY NYBL_INSTRUCTION_SETS ${name})
endfunction()

nybl_add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  target_compile_definitions(nybl PRIVATE NYBL_HAS_AVX)
  nybl_add_instruction_set(avx2 -mavx2 -mfma)
  if(NYBL_CPU_SIMDE)
    set_property(SOURCE select.cpp TARGET_DIRECTORY nybl PROPERTY COMPILE_DEFINITIONS NYBL_CPU_SIMDE)
    target_include_directories(nybl_cpu_kernels PRIVATE ${PROJECT_SOURCE_DIR})
    set(avx512 -DNYBL_CPU_SIMDE -O1 -Wno-psabi)
  else()
    set(avx512 -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma)
    set(vbmi -mavx512vbmi)
  endif()
  nybl_add_instruction_set(avx512 ${avx512})
  foreach(name IN ITEMS avx512_bf16 amx)
    nybl_add_instruction_set(${name} ${avx512} ${vbmi})
  endforeach()
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64" AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  target_compile_definitions(nybl PRIVATE NYBL_HAS_NEON)
  nybl_add_instruction_set(neon -march=armv8.2-a+dotprod)
endif()
