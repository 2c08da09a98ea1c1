find_package(GTest REQUIRED)

foreach(part IN ITEMS support api cpu hopper gfx950 cli)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${part}/CMakeLists.txt)
    add_subdirectory(${part})
  endif()
endforeach()
