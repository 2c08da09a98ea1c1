find_package(CLI11 2.1 REQUIRED)
find_package(fmt 8 REQUIRED)
find_package(nlohmann_json 3.9 REQUIRED)

add_executable(
  nybl_command
  arguments.cpp
  check.cpp
  devices.cpp
  feed_forward.cpp
  gemm.cpp
  gemm_list.cpp
  input.cpp
  main.cpp
  measure.cpp
  problem_list.cpp
  progress.cpp
  report.cpp
  tune.cpp)
target_link_libraries(nybl_command PRIVATE nybl_support CLI11::CLI11 fmt::fmt-header-only
                                           nlohmann_json::nlohmann_json)
set_target_properties(
  nybl_command
  PROPERTIES OUTPUT_NAME nybl
             RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
             INSTALL_RPATH "$ORIGIN/../${CMAKE_INSTALL_LIBDIR}")
# The only users of CLI11, fmt and the JSON library. Optimising them takes long and gains nothing.
set_source_files_properties(arguments.cpp report.cpp PROPERTIES COMPILE_OPTIONS -O0)

install(TARGETS nybl_command COMPONENT command)
