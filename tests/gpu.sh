#!/usr/bin/env bash
# Everything that needs a GPU, on a host with pip's PyTorch, nvcc and the output of tests/bundle.sh.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/../launch/common.sh"

usage() {
  cat <<'TEXT'
Usage: tests/gpu.sh [STAGE...]

Runs these stages, or all of them. Each is stopped after 10 minutes, and logs to build-gpu/logs.

  build         Unpacks the bundle and builds, for the card if there is one, and runs two CPU ranks
  compare       The GPU against the CPU on the same masks, and the unit tests
  nccl          NCCL on one rank and on two
  suite-1, -2   All other tests, on the GPU
  sanitize      Our kernels under compute-sanitizer
  bench-default The seven GPU workloads beside PyTorch, both at their defaults
  bench-bf16    The same beside PyTorch in bf16
  bench-fp32    Both in strict float32
  bench-small   The four small models and tabular, beside their peers
  bench-large   head, unet and a transformer encoder
  bench-qa      Question answering, if QA_DATA names a SQuAD file and QA_MODEL a model's folder
TEXT
}

stages=(build compare nccl suite-1 suite-2 sanitize bench-default bench-bf16 bench-fp32 bench-small bench-large bench-qa)
build=$root/build-gpu
deps=$build/dependencies
export OPAL_PREFIX=$deps PMIX_INSTALL_PREFIX=$deps OMPI_CC=gcc OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
export PATH=$deps/bin:$deps/python/cmake/data/bin:$PATH:$deps/python/bin PYTHONPATH=$root/python:$deps/python
export DROPCAST_BIN=$build/bin/dropcast DROPCAST_TEST_SHARED_GPU=1 PYTHONUNBUFFERED=1
[[ ! -d $deps/fashion-mnist ]] || export FASHION_MNIST=$deps/fashion-mnist
cd "$root"

build_all() {
  local bundle=$root/build-bundle/dependencies.tar.xz torch cards=8.0\;9.0
  [[ -f $bundle ]] || die "$bundle is missing. Make it with tests/bundle.sh, where there is a network"
  if [[ ! -f $deps/.whole || $bundle -nt $deps/.whole ]]; then
    rm -rf "$deps" && python3 -m tarfile -e "$bundle" "$deps" && touch "$deps/.whole"
  fi
  type cmake ninja nvcc g++ >/dev/null || die "a tool is missing. tests/bundle.sh PYTHON_VERSION adds CMake and Ninja"
  torch=$(python3 -c 'import torch; print(torch.utils.cmake_prefix_path)')
  ! has_gpu || cards=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader | sort -u | paste -sd';')
  # Without HDF5_ROOT, CMake goes by the host's h5cc, whose version may be too old.
  cmake -S . -B "$build" -G Ninja -DDROPCAST_CUDA=ON -DCMAKE_UNITY_BUILD=ON -DTORCH_CUDA_ARCH_LIST="$cards" \
    -DCMAKE_PREFIX_PATH="$deps;$torch" -DMPI_HOME="$deps" -DCMAKE_EXE_LINKER_FLAGS="-L'$deps/lib'" \
    -DHDF5_ROOT="$deps" -DCMAKE_REQUIRE_FIND_PACKAGE_HDF5=ON
  cmake --build "$build" --parallel "$(compile_jobs)"
  "$DROPCAST_BIN-mpirun" devices
  CUDA_VISIBLE_DEVICES='' DROPCAST_TEST_SHARED_GPU='' python3 -m pytest tests/test_sampling.py -k 'unrelated or weight'
}

run_tests() { python3 -m pytest --numprocesses "$(test_jobs)" --dist loadgroup "$@"; }

# Every other file, of those that have no stage of their own.
run_half_of_suite() {
  local files
  mapfile -t files < <(printf '%s\n' tests/test_*.py | grep -Ev '_(gpu|gpu_kernels|precision|nccl|attention)\.py' | sed -n "$1~2p")
  run_tests "${files[@]}"
}

# With its cache, LibTorch's allocator would hide a write past the end of a tensor.
sanitize() {
  local tool
  for tool in memcheck initcheck synccheck racecheck; do
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool "$tool" --error-exitcode 9 --report-api-errors no \
      "$build/bin/unit_tests" --gtest_filter='Devices.Pass*:GpuChains.*:GpuKernels.*'
  done
  printf '#!/bin/sh\nexec compute-sanitizer --error-exitcode 9 --report-api-errors no "$@"\n' >"$build/sanitized"
  chmod +x "$build/sanitized"
  DROPCAST_WRAPPER=$build/sanitized run_tests tests/test_gpu.py -k 'replays_its_tiles or regression'
}

run_stage() {
  [[ $1 == build || -x $DROPCAST_BIN ]] || die "run tests/gpu.sh build first"
  case $1 in
    build) build_all ;;
    compare) ctest --test-dir "$build" --output-on-failure; run_tests tests/test_{gpu,gpu_kernels,precision,attention}.py ;;
    nccl) python3 -m pytest tests/test_nccl.py ;;
    suite-*) run_half_of_suite "${1#suite-}" ;;
    sanitize) sanitize ;;
    bench-default | bench-bf16 | bench-fp32) python3 bench/gpu.py --peers "${1#bench-}" ;;
    bench-small) python3 bench/speed.py mlp convnet lenet channels tabular ;;
    bench-large) python3 bench/speed.py head unet encoder ;;
    bench-qa) if [[ -n ${QA_DATA:-} ]]; then python3 bench/questions.py "$QA_DATA" --model "${QA_MODEL:?}"; else echo "skipped: QA_DATA is not set"; fi ;;
  esac
}

[[ ${1:-} != --stage ]] || { run_stage "$2"; exit; }
for stage in "$@"; do
  [[ " ${stages[*]} " == *" $stage "* ]] || { usage >&2 && exit 2; }
done
(($#)) || set -- "${stages[@]}"
mkdir -p "$build/logs"
failed=()
for stage in "$@"; do
  [[ $stage == build ]] || has_gpu || die "the stage $stage needs a GPU, and nvidia-smi shows none"
  echo "== $stage"
  timeout 590 "$root/tests/gpu.sh" --stage "$stage" 2>&1 | tee "$build/logs/$stage.log" || failed+=("$stage")
  [[ ${failed[0]:-} != build ]] || break
done
((${#failed[@]} == 0)) || die "these stages failed: ${failed[*]}"
