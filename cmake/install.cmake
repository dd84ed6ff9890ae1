# The program, its launcher, the library with its CMake package, and the scripts.

include(CMakePackageConfigHelpers)

# The libraries are found beside the program, or where they were at build time. The path is the same
# before and after installing: CMake would otherwise pad it with empty entries, which mean the
# current folder.
get_filename_component(torch_folder "${TORCH_LIBRARY}" DIRECTORY)
list(TRANSFORM CMAKE_PREFIX_PATH APPEND /lib OUTPUT_VARIABLE prefix_folders)
set_target_properties(dropcast dropcast_program PROPERTIES BUILD_WITH_INSTALL_RPATH ON
  INSTALL_RPATH "$ORIGIN/../lib;${torch_folder};${prefix_folders}" INSTALL_RPATH_USE_LINK_PATH ON)

install(TARGETS dropcast_program)
install(TARGETS dropcast EXPORT dropcast-targets DESTINATION lib)
install(PROGRAMS "${PROJECT_BINARY_DIR}/bin/dropcast-mpirun" DESTINATION bin)
install(DIRECTORY include/ DESTINATION include)
install(DIRECTORY slurm docs DESTINATION share/dropcast USE_SOURCE_PERMISSIONS)
install(PROGRAMS launch/sweep.sh DESTINATION share/dropcast/launch)
install(PROGRAMS launch/installed-mpirun.sh DESTINATION share/dropcast/launch RENAME mpirun.sh)

install(EXPORT dropcast-targets NAMESPACE dropcast:: DESTINATION lib/cmake/dropcast)
write_basic_package_version_file(dropcast-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/dropcast-config.cmake "${PROJECT_BINARY_DIR}/dropcast-config-version.cmake"
  DESTINATION lib/cmake/dropcast)
