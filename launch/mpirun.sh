#!/usr/bin/env bash
# launch/mpirun.sh -n N ARGS runs `dropcast ARGS` on N ranks. --help says more.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

# The CUDA build runs on the CPU too, and other hosts may have GPUs where this one has none.
for kind in "$(flavour)" cuda cpu; do
  [[ $kind != cpu || -n ${DROPCAST_FLAVOUR:-} || " $* " != *" --host"* || ! -x $root/build-cuda/bin/dropcast ]] || continue
  launcher=$(build_folder "$kind")/bin/dropcast-mpirun
  [[ ! -x ${launcher%-mpirun} ]] || exec "$launcher" "$@"
done
die "dropcast is not built yet. Run launch/setup.sh"
