#!/usr/bin/env bash
# Builds with sanitizers, and runs tests under them: tests/sanitize.sh address|thread [PYTEST ARGS]
# address has AddressSanitizer and UndefinedBehaviorSanitizer, and thread has ThreadSanitizer.
set -euo pipefail
shopt -s nullglob
# shellcheck source=launch/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/../launch/common.sh"

kind=${1:-}
case $kind in
  # The tests left out measure or cap memory, link a program without the sanitizer, or would take
  # minutes each on the mock GPU.
  address)
    sanitizers=address,undefined
    tests=(--ignore tests/test_memory.py --ignore tests/test_install.py -k 'not (specified_weights and gpu)')
    ;;
  thread) sanitizers=thread tests=(tests/test_{ranks,faults,gpu,data,augmentation}.py -k 'not fifty and not architectures') ;;
  *) die "the first argument must be address or thread" 2 ;;
esac
shift
(($# == 0)) || tests=("$@")

cd "$root"
make_environment cpu
prefix=$(environment_folder)/cpu
build=$root/build-$kind
export PATH=$prefix/bin:$PATH DROPCAST_BIN=$build/bin/dropcast DROPCAST_TEST_SANITIZED=1
mapfile -t options < <(toolchain_options "$prefix")
cmake -B "$build" -G Ninja "${options[@]}" -DMPI_HOME="$prefix" -DCMAKE_BUILD_TYPE=None \
  -DCMAKE_CXX_FLAGS="-O1 -g1 -fsanitize=$sanitizers" >/dev/null
cmake --build "$build" --parallel "$(compile_jobs)"

# Reports go to files, since a test that expects a failure would swallow them. MPI and LibTorch
# keep memory to the end, and are not instrumented.
rm -f "$build"/report.*
export ASAN_OPTIONS=log_path=$build/report:detect_leaks=0:allocator_may_return_null=1
# The mock GPU's fibers would fill the stacks that this check keeps, and take minutes for a kernel.
ASAN_OPTIONS+=:detect_stack_use_after_return=0
export UBSAN_OPTIONS=log_path=$build/report:print_stacktrace=1
export TSAN_OPTIONS=log_path=$build/report:ignore_noninstrumented_modules=1:exitcode=0
# Open MPI and UCX would otherwise patch the very functions that the sanitizers intercept, and PMIx
# map memory where they keep their own.
export OMPI_MCA_memory=^patcher UCX_MEM_EVENTS=no PMIX_MCA_gds=hash
# Archer tells ThreadSanitizer where OpenMP synchronises.
[[ $kind == address ]] || export OMP_TOOL_LIBRARIES=$prefix/lib/libarcher.so.bak
status=0
[[ $kind == thread ]] || ctest --test-dir "$build" --output-on-failure || status=$?
python -m pytest --numprocesses "$(test_jobs)" --dist loadgroup "${tests[@]}" || status=$?
reports=("$build"/report.*)
((${#reports[@]} == 0)) || die "the sanitizers wrote ${#reports[@]} reports: $build/report.*"
exit "$status"
