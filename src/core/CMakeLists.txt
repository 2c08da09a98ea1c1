target_sources(nybl PRIVATE
  arguments.cpp backend.cpp csv.cpp describe.cpp files.cpp overlap.cpp registry.cpp text.cpp
  tuning_file.cpp)
set_source_files_properties(registry.cpp TARGET_DIRECTORY nybl
  PROPERTIES COMPILE_DEFINITIONS NYBL_VERSION="${PROJECT_VERSION}")
