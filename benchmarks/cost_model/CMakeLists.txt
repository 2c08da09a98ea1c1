find_package(fmt REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

# The library's own objects, but for the one that chooses among the plans.
add_executable(nybl_plan_sweep operands.cpp sweep.cpp $<TARGET_OBJECTS:nybl>
  $<TARGET_OBJECTS:nybl_support>
  $<TARGET_OBJECTS:nybl_cpu_kernels> "$<FILTER:$<TARGET_OBJECTS:nybl_hopper>,EXCLUDE,/plan\\.cpp>")
target_include_directories(nybl_plan_sweep PRIVATE
  ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(nybl_plan_sweep PRIVATE
  CUDA::cudart_static fmt::fmt-header-only OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})

set(model estimate.cpp pipeline_size.cpp)
list(TRANSFORM model PREPEND ${PROJECT_SOURCE_DIR}/src/hopper/plan/)
add_executable(nybl_plan_score score.cpp ${model})
target_include_directories(nybl_plan_score PRIVATE
  ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(nybl_plan_score PRIVATE fmt::fmt-header-only OpenMP::OpenMP_CXX)
