find_package(GTest REQUIRED CONFIG)

# The verifier and the planted faults.
file(GLOB check_sources CONFIGURE_DEPENDS checks/*.cpp)
add_library(checks OBJECT ${check_sources})
target_precompile_headers(checks REUSE_FROM dropcast_core)
target_link_libraries(checks PUBLIC dropcast_core)

file(GLOB unit_sources CONFIGURE_DEPENDS unit/*.cpp)
add_executable(unit_tests ${unit_sources})
set_target_properties(unit_tests PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(unit_tests PRIVATE -O0)
target_link_libraries(unit_tests PRIVATE dropcast_core checks GTest::gmock)

foreach(suite IN ITEMS Philox Masks Placement Grid Axes Rewrites Products Functions Split Devices Kernels Chains GpuChains GpuKernels)
  add_test(NAME ${suite} COMMAND unit_tests --gtest_filter=${suite}.*)
endforeach()
add_test(NAME OnRanks COMMAND "${MPIEXEC_EXECUTABLE}" ${MPIEXEC_NUMPROC_FLAG} 2
  $<TARGET_FILE:unit_tests> --gtest_filter=OnRanks.*)
set_tests_properties(Axes Rewrites Products Functions Split PROPERTIES ENVIRONMENT DROPCAST_TEST_VERIFY=1)
set_tests_properties(OnRanks PROPERTIES ENVIRONMENT
  "OMPI_ALLOW_RUN_AS_ROOT=1;OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1;OMPI_MCA_rmaps_base_oversubscribe=1;PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe")

# Without CUDA, the unit tests and a second program with its launcher run on a mock GPU.
if(DROPCAST_CUDA)
  target_link_libraries(unit_tests PRIVATE dropcast_gpu)
else()
  find_package(Boost 1.74 REQUIRED CONFIG COMPONENTS context)
  file(GLOB mock_sources CONFIGURE_DEPENDS mock_gpu/*.cpp)
  add_library(mock_gpu OBJECT ${mock_sources})
  target_compile_options(mock_gpu PRIVATE -O2)
  target_precompile_headers(mock_gpu REUSE_FROM dropcast_core)
  set_source_files_properties(mock_gpu/threads.cpp PROPERTIES
    COMPILE_OPTIONS -O3 SKIP_UNITY_BUILD_INCLUSION ON SKIP_PRECOMPILE_HEADERS ON)
  target_link_libraries(mock_gpu PUBLIC dropcast_core Boost::context)
  target_link_libraries(unit_tests PRIVATE mock_gpu)

  add_executable(dropcast_mock)
  target_link_libraries(dropcast_mock PRIVATE dropcast_cli dropcast_core checks mock_gpu)
  set_target_properties(dropcast_mock PROPERTIES OUTPUT_NAME dropcast
    RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/mock")
  configure_file(../launch/dropcast-mpirun.in "${PROJECT_BINARY_DIR}/mock/dropcast-mpirun" @ONLY)
endif()

# For tests/many_models.py, which builds it.
add_executable(many_jobs EXCLUDE_FROM_ALL many_jobs/main.cpp ../src/cli/command.cpp)
target_compile_options(many_jobs PRIVATE -O0)
target_link_libraries(many_jobs PRIVATE dropcast_core dropcast_gpu checks Boost::program_options)
set_target_properties(many_jobs PROPERTIES OUTPUT_NAME dropcast UNITY_BUILD OFF
  RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/many")
configure_file(../launch/dropcast-mpirun.in "${PROJECT_BINARY_DIR}/many/dropcast-mpirun" @ONLY)
