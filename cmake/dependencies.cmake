# Finds what dropcast builds on, and gathers it in the target dropcast_dependencies.

if(DROPCAST_CUDA)
  # LibTorch reads this list and ignores CMAKE_CUDA_ARCHITECTURES. The PTX serves later cards.
  if(NOT DEFINED TORCH_CUDA_ARCH_LIST AND NOT DEFINED ENV{TORCH_CUDA_ARCH_LIST})
    set(TORCH_CUDA_ARCH_LIST "7.5;8.0;9.0+PTX")
  endif()
  set(CMAKE_CUDA_STANDARD 20)
  enable_language(CUDA)
endif()

find_package(Torch 2.10 REQUIRED)
find_package(MPI REQUIRED COMPONENTS C)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(Threads REQUIRED)
find_package(Boost 1.74 REQUIRED CONFIG COMPONENTS program_options)
find_package(fmt 9 REQUIRED)
find_package(hwy 1.3 REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)
find_package(PNG REQUIRED)
find_package(ZLIB REQUIRED)
find_package(HDF5 1.12 QUIET COMPONENTS C)

add_library(dropcast_dependencies INTERFACE)

# Another dependency's folder may hold the mpi.h of a different MPI.
target_include_directories(dropcast_dependencies SYSTEM INTERFACE ${MPI_C_INCLUDE_DIRS})

# pip's LibTorch finds its own CUDA libraries when it is loaded; the linker may see older ones.
target_link_options(dropcast_dependencies INTERFACE LINKER:--allow-shlib-undefined)

# pip's LibTorch 2.11 exports parts of std::filesystem that crash. The first library to be loaded wins.
set(standard_library_first "LINKER:--push-state,--no-as-needed,-lstdc++,--pop-state")
target_link_options(dropcast_dependencies INTERFACE "${standard_library_first}")

# These have no CMake package that all distributions ship.
foreach(header IN ITEMS xxhash zip jpeglib utf8proc)
  find_path(${header}_INCLUDE_DIR ${header}.h REQUIRED)
  target_include_directories(dropcast_dependencies SYSTEM INTERFACE "${${header}_INCLUDE_DIR}")
endforeach()
foreach(library IN ITEMS zip jpeg utf8proc)
  find_library(${library}_LIBRARY ${library} REQUIRED)
  target_link_libraries(dropcast_dependencies INTERFACE "${${library}_LIBRARY}")
endforeach()
if(HDF5_FOUND)
  target_compile_definitions(dropcast_dependencies INTERFACE DROPCAST_HAS_HDF5)
  target_link_libraries(dropcast_dependencies INTERFACE HDF5::HDF5)
else()
  message(STATUS "HDF5 was not found: this build will refuse HDF5 files")
endif()
target_compile_definitions(dropcast_dependencies INTERFACE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
target_link_libraries(dropcast_dependencies INTERFACE
  MPI::MPI_C torch OpenMP::OpenMP_CXX Threads::Threads Boost::headers fmt::fmt hwy::hwy
  nlohmann_json::nlohmann_json PNG::PNG ZLIB::ZLIB)

if(DROPCAST_CUDA)
  # It must be the NCCL that LibTorch loads. pip keeps that beside the torch package.
  set(beside_torch "${TORCH_INSTALL_PREFIX}/../nvidia/nccl" "${TORCH_INSTALL_PREFIX}")
  find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${beside_torch} PATH_SUFFIXES include REQUIRED)
  find_library(NCCL_LIBRARY NAMES libnccl.so.2 HINTS ${beside_torch} PATH_SUFFIXES lib REQUIRED)
  find_package(CUDAToolkit REQUIRED)
  target_include_directories(dropcast_dependencies SYSTEM INTERFACE "${NCCL_INCLUDE_DIR}")
  target_link_libraries(dropcast_dependencies INTERFACE "${NCCL_LIBRARY}" CUDA::cudart)
endif()
