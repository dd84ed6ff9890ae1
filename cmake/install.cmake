# The program, its launcher, the library with its CMake package, and the scripts.

include(CMakePackageConfigHelpers)

# What is installed finds the libraries where they were found, or beside itself.
set_target_properties(dropcast dropcast_program PROPERTIES
  INSTALL_RPATH "$ORIGIN/../lib" INSTALL_RPATH_USE_LINK_PATH ON)
# The build folder's own environment is one of those places, though it lies inside the source tree.
get_filename_component(torch_folder "${TORCH_LIBRARY}" DIRECTORY)
set_property(TARGET dropcast dropcast_program APPEND PROPERTY INSTALL_RPATH "${torch_folder}")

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
