find_package(GTest REQUIRED)

foreach(part IN ITEMS support api cpu hopper gfx950 cli)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${part}/CMakeLists.txt)
    add_subdirectory(${part})
  endif()
endforeach()

set_property(SOURCE api/tuning_test.cpp TARGET_DIRECTORY nybl_api_tests APPEND
  PROPERTY COMPILE_DEFINITIONS NYBL_STORED_DIR="${CMAKE_CURRENT_SOURCE_DIR}/stored")
