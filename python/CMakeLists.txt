# Leaves an importable, relocatable package in <build>/python/nybl.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

set(package ${CMAKE_CURRENT_BINARY_DIR}/nybl)
set(library_name $<TARGET_SONAME_FILE_NAME:nybl>)

nanobind_add_module(nybl_binding NB_SUPPRESS_WARNINGS NOMINSIZE NB_DOMAIN nybl
  binding/call.cpp binding/conversions.cpp binding/module.cpp binding/products.cpp
  binding/records.cpp binding/torch_modes.cpp binding/torch_runtime.cpp binding/torch_tensor.cpp
  binding/tuning.cpp)
target_link_libraries(nybl_binding PRIVATE nybl ${CMAKE_DL_LIBS})
set_target_properties(nybl_binding PROPERTIES
  OUTPUT_NAME _C
  LIBRARY_OUTPUT_DIRECTORY ${package}
  BUILD_WITH_INSTALL_RPATH ON
  INSTALL_RPATH $ORIGIN)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}
  nybl/*.py nybl/*.pyi nybl/py.typed nybl_plugins/*.py)
set(copies)
foreach(source IN LISTS sources)
  set(original ${CMAKE_CURRENT_SOURCE_DIR}/${source})
  set(copy ${CMAKE_CURRENT_BINARY_DIR}/${source})
  add_custom_command(OUTPUT ${copy} DEPENDS ${original}
    COMMAND ${CMAKE_COMMAND} -E copy ${original} ${copy})
  list(APPEND copies ${copy})
endforeach()
add_custom_target(nybl_python ALL DEPENDS ${copies}
  COMMAND ${CMAKE_COMMAND} -E copy_if_different $<TARGET_FILE:nybl> ${package}/${library_name})
add_dependencies(nybl_python nybl_binding)

install(TARGETS nybl_binding LIBRARY DESTINATION nybl COMPONENT python EXCLUDE_FROM_ALL)
install(PROGRAMS ${package}/${library_name} DESTINATION nybl COMPONENT python EXCLUDE_FROM_ALL)
