cmake_minimum_required(VERSION 3.24)
project(dropcast VERSION 0.2.0 LANGUAGES C CXX)

option(DROPCAST_CUDA "Build for GPUs, with NCCL" OFF)
option(DROPCAST_TESTS "Build the unit tests" ${PROJECT_IS_TOP_LEVEL})

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
# A project that fetches dropcast may have no build type.
add_compile_options("$<$<AND:$<CONFIG:>,$<COMPILE_LANGUAGE:CXX>>:-O2>")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")

include(cmake/dependencies.cmake)

# A source's name says what it is for: *_cuda needs CUDA, and *_absent stands in for it.
file(GLOB sources CONFIGURE_DEPENDS src/*/*.cpp)
list(FILTER sources EXCLUDE REGEX "(/src/cli/[^/]*|_cuda\\.cpp|_absent\\.cpp)$")
if(DROPCAST_CUDA)
  file(GLOB gpu_sources CONFIGURE_DEPENDS src/*/*_cuda.cpp)
  file(GLOB kernel_sources CONFIGURE_DEPENDS src/*/*_kernel.cpp)
  set_source_files_properties(${kernel_sources} PROPERTIES LANGUAGE CUDA SKIP_UNITY_BUILD_INCLUSION ON)
else()
  file(GLOB gpu_sources CONFIGURE_DEPENDS src/*/*_absent.cpp)
endif()

add_library(dropcast_core OBJECT ${sources})
target_include_directories(dropcast_core PUBLIC include src)
target_compile_definitions(dropcast_core PUBLIC DROPCAST_VERSION="${PROJECT_VERSION}")
target_compile_options(dropcast_core PUBLIC "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")
target_link_libraries(dropcast_core PUBLIC dropcast_dependencies)
target_precompile_headers(dropcast_core PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:${PROJECT_SOURCE_DIR}/src/support/precompiled.h>")

# With CMAKE_UNITY_BUILD, each folder is compiled as one unit, which parses LibTorch's headers once.
set_target_properties(dropcast_core PROPERTIES UNITY_BUILD_MODE GROUP)
foreach(source IN LISTS sources)
  if(source MATCHES "/src/([a-z]+)/[a-z0-9_]+\\.cpp$")
    set_source_files_properties("${source}" PROPERTIES UNITY_GROUP "${CMAKE_MATCH_1}")
  endif()
endforeach()

# Vector code is compiled once for each instruction set, and has no need of LibTorch.
file(GLOB vector_sources CONFIGURE_DEPENDS src/*/*_vector.cpp)
set_source_files_properties(${vector_sources} PROPERTIES
  COMPILE_DEFINITIONS "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_AVX3_DL|HWY_AVX3_ZEN4|HWY_AVX3_SPR|HWY_AVX10_2|HWY_ALL_SVE)"
  COMPILE_OPTIONS -O3 SKIP_PRECOMPILE_HEADERS ON SKIP_UNITY_BUILD_INCLUSION ON)

# These are apart from the core, so that the tests can link a mock GPU to the same program.
add_library(dropcast_gpu OBJECT ${gpu_sources})
file(GLOB cli_sources CONFIGURE_DEPENDS src/cli/*.cpp)
add_library(dropcast_cli OBJECT ${cli_sources})
target_link_libraries(dropcast_gpu PUBLIC dropcast_core)
target_link_libraries(dropcast_cli PUBLIC dropcast_core Boost::program_options)

foreach(target IN ITEMS dropcast_gpu dropcast_cli)
  target_precompile_headers(${target} REUSE_FROM dropcast_core)
endforeach()

add_executable(dropcast_program)
set_target_properties(dropcast_program PROPERTIES OUTPUT_NAME dropcast)
target_link_libraries(dropcast_program PRIVATE dropcast_cli dropcast_core dropcast_gpu)

# The launcher beside the program starts it with the mpirun of the MPI that it is linked to.
include(CheckSymbolExists)
set(CMAKE_REQUIRED_LIBRARIES MPI::MPI_C)
check_symbol_exists(OPEN_MPI mpi.h has_open_mpi)
unset(CMAKE_REQUIRED_LIBRARIES)
set(DROPCAST_IS_OPEN_MPI OFF)
if(has_open_mpi)
  set(DROPCAST_IS_OPEN_MPI ON)
endif()
configure_file(launch/dropcast-mpirun.in bin/dropcast-mpirun @ONLY)

add_library(dropcast SHARED)
add_library(dropcast::dropcast ALIAS dropcast)
target_link_libraries(dropcast PRIVATE dropcast_core dropcast_gpu PUBLIC torch MPI::MPI_C)
target_link_options(dropcast INTERFACE "${standard_library_first}" LINKER:--allow-shlib-undefined)
target_compile_features(dropcast PUBLIC cxx_std_20)
target_compile_definitions(dropcast INTERFACE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
target_include_directories(dropcast PUBLIC
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>" "$<INSTALL_INTERFACE:include>")

include(cmake/install.cmake)

if(DROPCAST_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
