# The CPU build, and the Python that the demo and the tests use.
channels: [conda-forge, nodefaults]
dependencies:
  - pytorch=2.14.1=cpu_mkl*
  - python=3.13
  - gxx_linux-64=14.4
  - cmake=4.4
  - ninja=1.13
  - ccache=4.14
  - openmpi=5.0.11
  - libboost-devel=1.91
  - libhwy=1.4
  - fmt=12.1
  - nlohmann_json=3.12
  - xxhash=0.8
  - libpng=1.6
  - libjpeg-turbo=3
  - hdf5=2.2=nompi*
  - zlib=1.3
  - libzip=1.11
  - libutf8proc=2
  - gtest=1.18
  - scikit-learn=1.9
  - pandas=3
  - h5py=3
  - pillow=12
  - transformers=5.9
  - pytest=9.1
  - pytest-xdist=3.8
