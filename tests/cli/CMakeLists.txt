# The command's tests run under pytest. They preload this library to see it catch wrong results.
if(NYBL_CLI)
  add_library(nybl_faulty MODULE faulty.cpp)
  target_link_libraries(nybl_faulty PRIVATE nybl_support)
endif()
