#!/usr/bin/env bash
# Packs what tests/gpu.sh needs on a host without a network, as build-bundle/dependencies.tar.xz:
# the C++ libraries, Open MPI, the benchmark's peers and, if it is here, Fashion-MNIST.
#   tests/bundle.sh [PYTHON_VERSION]
# Given the host's Python, such as 3.12, it adds CMake, Ninja and the packages that the tests import.
set -euo pipefail
shopt -s nullglob
# shellcheck source=launch/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/../launch/common.sh"

make_environment bundle
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
cd "$(environment_folder)/bundle"
prefix=$(pwd -P)

libraries=(lib/lib{mpi,boost_program_options,boost_container,hwy,hwy_contrib,hwy_test,fmt,png,png16,z,jpeg,zip,utf8proc,hdf5,gtest,gtest_main,gmock,gmock_main}.so*)
programs=(bin/{mpirun,mpiexec,orterun,orted,mpicc,opal_wrapper})
mapfile -t plugins < <(printf '%s\n' lib/openmpi/mca_*.so | grep -Ev 'ucx|openib|cuda|gpusm|romio|_(spml|sshmem|scoll|memheap|atomic)_')
# Of Boost's 15,000 headers, those that the sources reach, whichever compiler reads them.
mapfile -t boost < <(grep -rh '^#include <boost/' "$root/src" | g++ -std=c++20 -Iinclude -M -xc++ - |
  grep -o '\binclude/boost/[^ ]*' | grep -Ev 'boost/(config/|version)' | sort -u)
cp -a --parents -t "$stage" "${libraries[@]}" "${programs[@]}" "${plugins[@]}" "${boost[@]}" \
  include/boost/{version.hpp,config} include/{fmt,gmock,gtest,hwy,libpng16,nlohmann,openmpi} \
  include/{mpi,png,H5,hdf5,xxh,zip,zconf,zlib,jpeglib,jerror,jconfig,jmorecfg,utf8proc}*.h \
  lib/cmake/{Boost,boost_headers,boost_program_options,boost_container,fmt,GTest,hwy}* \
  share/{cmake/nlohmann_json,openmpi,pmix} etc/{openmpi,pmix}* lib/pmix
ldd "${libraries[@]}" "${programs[@]}" "${plugins[@]}" lib/pmix/*.so | awk '$2 == "=>" {print $1, $3}' | sort -u |
  while read -r name file; do
    [[ $(realpath -m "$file") != "$prefix"/* || -e $stage/lib/$name ]] || cp -L "$file" "$stage/lib/$name"
  done
ln -s libstdc++.so.6 "$stage/lib/libstdc++.so"
find "$stage/bin" "$stage/lib" -type f \( -name '*.so*' -o -path '*/bin/*' \) -exec strip --strip-unneeded {} +
sed -i "s|$prefix|\${prefix}|g" "$stage"/share/openmpi/*-wrapper-data.txt
# Open MPI 4 otherwise wants ssh, even on one node.
echo "plm = isolated" >>"$stage/etc/openmpi-mca-params.conf"

install_packages() { python3 -m pip install --quiet --no-compile --target "$stage/python" "$@"; }
mapfile -t peers < <(grep -E '^(baal|torch-uncertainty)' "$root/bench/requirements.txt")
install_packages --no-deps "${peers[@]}" structlog "monai==1.5.*" nibabel seqeval
if (($#)); then
  install_packages --python-version "$1" --only-binary :all: --upgrade \
    cmake ninja pytest pytest-xdist scikit-learn pandas h5py pillow transformers
fi
fashion=${FASHION_MNIST:-/usr/share/datasets/fashion-mnist}
[[ ! -d $fashion ]] || cp -r "$fashion" "$stage/fashion-mnist"

mkdir -p "$root/build-bundle"
tar -C "$stage" -cf - . | xz -3 -T0 >"$root/build-bundle/dependencies.tar.xz"
du -h "$root/build-bundle/dependencies.tar.xz"
