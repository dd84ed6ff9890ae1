find_package(GTest REQUIRED CONFIG)
file(GLOB unit_sources CONFIGURE_DEPENDS unit/*.cpp)
add_executable(unit_tests ${unit_sources})
set_target_properties(unit_tests PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(unit_tests PRIVATE -O0)
target_link_libraries(unit_tests PRIVATE dropcast_core GTest::gmock)

foreach(suite IN ITEMS Philox Masks Placement Grid Rewrites Split Devices)
  add_test(NAME ${suite} COMMAND unit_tests --gtest_filter=${suite}.*)
endforeach()
add_test(NAME OnRanks COMMAND "${MPIEXEC_EXECUTABLE}" ${MPIEXEC_NUMPROC_FLAG} 2
  $<TARGET_FILE:unit_tests> --gtest_filter=OnRanks.*)
set_tests_properties(OnRanks PROPERTIES ENVIRONMENT
  "OMPI_ALLOW_RUN_AS_ROOT=1;OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1;OMPI_MCA_rmaps_base_oversubscribe=1;PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe")
