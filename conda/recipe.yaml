# rattler-build build --recipe conda --channel conda-forge [--variant flavour=cuda]
context:
  version: 0.2.0

package:
  name: dropcast
  version: ${{ version }}

source:
  path: ..

build:
  string: ${{ flavour }}_h${{ hash }}_0
  script:
    file: build.sh
    env:
      DROPCAST_FLAVOUR: ${{ flavour }}

requirements:
  build:
    - ${{ compiler("c") }}
    - ${{ compiler("cxx") }}
    - ${{ stdlib("c") }}
    - cmake
    - ninja
    - if: flavour == "cuda"
      then: [cuda-nvcc, cuda-version 12.9.*]
  host:
    - if: flavour == "cuda"
      then:
        - libtorch ==2.10.0 cuda129_mkl*
        - cuda-version 12.9.*
        - cuda-cudart-dev
        - cuda-nvrtc-dev
        - cuda-nvtx-dev
        - libcublas-dev
        - libcusparse-dev
        - libcusolver-dev
        - nccl
      else: libtorch ==2.14.1 cpu_mkl*
    - openmpi 5.0.*
    - libboost-devel
    - libhwy >=1.3
    - fmt
    - nlohmann_json
    - xxhash
    - libpng
    - libjpeg-turbo
    - hdf5 * nompi*
    - zlib
    - libzip
    - libutf8proc
  run:
    - libtorch * ${{ flavour }}*

tests:
  - script:
      - test "$(dropcast --version)" = "dropcast ${{ version }}"
      - dropcast-mpirun -n 2 devices --device cpu
  - package_contents:
      files:
        - lib/cmake/dropcast/dropcast-config.cmake
        - share/dropcast/launch/mpirun.sh
        - share/dropcast/slurm/requeue.sbatch

about:
  summary: Monte Carlo dropout evaluation of PyTorch models, on many GPUs or CPUs
