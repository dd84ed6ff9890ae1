#!/usr/bin/env bash
# Installs the dependencies inside the checkout, and builds dropcast. It needs no root.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

usage() {
  cat <<'TEXT'
Usage: launch/setup.sh [--cpu | --cuda] [--site-mpi] [--tests]

  --cpu, --cuda  Which build to make (--cuda where there is a GPU). Login nodes often have none
  --site-mpi     Use the MPI whose mpicc is on PATH, not conda-forge's Open MPI
  --tests        Build the unit tests too
TEXT
}

kind=$(flavour)
targets=(dropcast_program dropcast)
mpicc=
for option in "$@"; do
  case $option in
    --cpu | --cuda) kind=${option#--} ;;
    --site-mpi) mpicc=$(type -P mpicc) || die "--site-mpi needs mpicc on PATH: load your MPI module" 2 ;;
    --tests) targets=(all) ;;
    -h | --help) usage && exit 0 ;;
    *) die "unknown option $option. Try launch/setup.sh --help" 2 ;;
  esac
done

prefix=$(environment_folder)/$kind
build=$(build_folder "$kind")
# Once chosen, the site's MPI stays, so that the demo and the tests don't undo the choice.
[[ -n $mpicc || ! -f $build/site-mpi ]] || mpicc=$(cat "$build/site-mpi")
make_environment "$kind" "${mpicc:+^openmpi}"

mapfile -t options < <(toolchain_options "$prefix")
if [[ -n $mpicc ]]; then
  [[ $(cat "$build/site-mpi" 2>/dev/null) == "$mpicc" ]] || rm -f "$build/CMakeCache.txt"
  mkdir -p "$build" && echo "$mpicc" >"$build/site-mpi"
  options+=(-DMPI_C_COMPILER="$mpicc" -DMPIEXEC_EXECUTABLE="$(dirname "$mpicc")/mpiexec")
  # conda's linker does not search the system's folders, where that MPI's own libraries are.
  options+=("-DCMAKE_EXE_LINKER_FLAGS=-Wl,--allow-shlib-undefined")
else
  options+=(-DMPI_HOME="$prefix")
fi
if [[ $kind == cuda ]]; then
  options+=(-DDROPCAST_CUDA=ON -DCMAKE_CUDA_COMPILER="$prefix/bin/nvcc")
  options+=(-DCMAKE_CUDA_HOST_COMPILER="$prefix/bin/x86_64-conda-linux-gnu-g++")
  options+=(-DCUDA_TOOLKIT_ROOT_DIR="$prefix/targets/x86_64-linux")
fi

export PATH=$prefix/bin:$PATH
if [[ ! -f $build/build.ninja || ! -f $build/CMakeCache.txt ]]; then
  mkdir -p "$build"
  cmake -S "$root" -B "$build" -G Ninja "${options[@]}" >"$build/configure.log" 2>&1 ||
    { rm -f "$build/CMakeCache.txt" && cat "$build/configure.log" >&2 && die "CMake failed"; }
fi
cmake --build "$build" --parallel "$(compile_jobs)" --target "${targets[@]}" >&2
echo "dropcast: built $build/bin/dropcast" >&2
