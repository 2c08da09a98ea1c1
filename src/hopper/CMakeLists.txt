option(NYBL_TRAP_ON_HANG "Make Hopper kernels trap at a barrier that waits too long" OFF)

add_library(nybl_hopper OBJECT
  backend.cpp
  convert/fold.cu convert/interleave.cu convert/pack.cu convert/pack_scaled.cu convert/quantize.cu
  convert/quantize_scaled.cu convert/round.cu convert/spans.cu convert/wide_columns.cu
  fused/add_partials.cu fused/kernel.cu
  launch/driver.cpp launch/fused.cpp launch/gemm.cpp launch/gemm_call.cpp launch/kernels.cpp
  launch/launcher.cpp launch/list.cu launch/moe.cpp launch/scratch.cpp launch/tensor_maps.cpp
  moe/combine.cu moe/gather.cu moe/route.cu moe/sort.cu
  plan/candidates.cpp plan/estimate.cpp plan/pipeline_size.cpp plan/plan.cpp
  plan/fusion.cpp plan/tiers.cpp)

# Each operand kind and family is a translation unit of its own, so that they compile side by side.
foreach(kernels IN ITEMS mxfp4_linear mxfp4_gated bf16_linear bf16_gated bf16_list
                         f16_linear f16_gated f16_list int8_linear fp8_linear
                         w4a8_linear w4a8_gated nvfp4_linear nvfp4_gated int4_linear int4_gated
                         int4_f16_linear int4_f16_gated w8a16_linear w8a16_gated
                         w8a8_linear w8a8_gated mxfp4_f16_linear mxfp4_f16_gated
                         mxfp4_plain_linear)
  string(REGEX REPLACE "_([a-z]+)$" ", Family::\\1" arguments "OperandKind::${kernels}")
  file(CONFIGURE OUTPUT ${kernels}.cu CONTENT [[
#include "hopper/mainloop/instantiate.cuh"
namespace nybl::hopper {
template const void* gemm_kernel<@arguments@>(int);
}
]] @ONLY)
  target_sources(nybl_hopper PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${kernels}.cu)
endforeach()

target_include_directories(nybl_hopper PRIVATE
  ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(nybl_hopper PRIVATE CUDA::cudart_static)
# CMake before 3.25.2 knows no C++20 for nvcc, so it is told that this is how to spell 17.
set_target_properties(nybl_hopper PROPERTIES
  CUDA_ARCHITECTURES OFF CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA17_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA17_EXTENSION_COMPILE_OPTION -std=c++20)
target_compile_options(nybl_hopper PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-gencode=arch=compute_90a,code=sm_90a>")
target_compile_definitions(nybl_hopper PRIVATE
  $<$<OR:$<CONFIG:Debug>,$<BOOL:${NYBL_TRAP_ON_HANG}>>:NYBL_TRAP_ON_HANG>)

target_sources(nybl PRIVATE $<TARGET_OBJECTS:nybl_hopper>)
set_property(SOURCE ${PROJECT_SOURCE_DIR}/src/core/registry.cpp TARGET_DIRECTORY nybl
  APPEND PROPERTY COMPILE_DEFINITIONS NYBL_HAS_HOPPER)
# Its include path would change the command of every other object.
target_link_libraries(nybl PRIVATE $<LINK_ONLY:CUDA::cudart_static>)
