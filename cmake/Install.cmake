# The CMake package. The library's own dependencies are all private, so users need none of them.
include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/nybl)

install(TARGETS nybl EXPORT nybl COMPONENT library INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/nybl TYPE INCLUDE COMPONENT library)
install(EXPORT nybl NAMESPACE nybl:: FILE nyblConfig.cmake DESTINATION ${package_dir}
        COMPONENT library)
write_basic_package_version_file(nyblConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/nyblConfigVersion.cmake DESTINATION ${package_dir}
        COMPONENT library)
