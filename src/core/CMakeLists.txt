target_sources(nybl PRIVATE
  arguments.cpp backend.cpp csv.cpp describe.cpp files.cpp fork.cpp layers.cpp operands.cpp
  overlap.cpp registry.cpp text.cpp tuning_file.cpp tuning_row.cpp)
set_property(SOURCE registry.cpp TARGET_DIRECTORY nybl
  APPEND PROPERTY COMPILE_DEFINITIONS NYBL_VERSION="${PROJECT_VERSION}")
