find_program(NYBL_AMDGPU_CLANG clang++-22)
find_program(NYBL_AMDGPU_LLD ld.lld-22)
if(NOT NYBL_AMDGPU_CLANG OR NOT NYBL_AMDGPU_LLD)
  message(STATUS "nybl: building without the gfx950 back end, which needs clang-22 and lld-22")
  return()
endif()

set(headers arguments.h tiles.h kernels/copy.h kernels/device.h kernels/elements.h
  kernels/operand.h kernels/output.h kernels/product.h)
set(code_objects)
foreach(name IN ITEMS gemm reduce relayout convert)
  set(code_object ${CMAKE_CURRENT_BINARY_DIR}/${name}.hsaco)
  add_custom_command(OUTPUT ${code_object}
    COMMAND ${NYBL_AMDGPU_CLANG} --target=amdgcn-amd-amdhsa -mcpu=gfx950 -nogpulib -ffreestanding
            -std=c++20 -O3 -Wall -I${PROJECT_SOURCE_DIR}/src
            ${CMAKE_CURRENT_SOURCE_DIR}/kernels/${name}.cpp -o ${code_object}
    DEPENDS kernels/${name}.cpp ${headers}
    COMMENT "Building gfx950 code object ${name}.hsaco"
    VERBATIM)
  list(APPEND code_objects ${code_object})
endforeach()
add_custom_target(nybl_gfx950_kernels DEPENDS ${code_objects})
add_dependencies(nybl nybl_gfx950_kernels)

target_sources(nybl PRIVATE backend.cpp convert.cpp gemm.cpp launch.cpp layout.cpp plan.cpp)
set_source_files_properties(launch.cpp TARGET_DIRECTORY nybl PROPERTIES
  COMPILE_DEFINITIONS NYBL_HSACO_DIR="${CMAKE_CURRENT_BINARY_DIR}"
  OBJECT_DEPENDS "${code_objects}")
set_property(SOURCE ${PROJECT_SOURCE_DIR}/src/core/registry.cpp TARGET_DIRECTORY nybl
  APPEND PROPERTY COMPILE_DEFINITIONS NYBL_HAS_GFX950)
target_link_libraries(nybl PRIVATE ${CMAKE_DL_LIBS})
