# shellcheck shell=bash
# What the batch scripts share. Set DROPCAST_HOME to the folder above this one if you copy a script.

# The program: $DROPCAST_BIN, or else the build of this checkout or installation that suits the job.
find_program() {
  local home candidate builds=(build build-cuda)
  home=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
  [[ -z ${SLURM_GPUS_ON_NODE:-}${SLURM_JOB_GPUS:-} ]] || builds=(build-cuda build)
  for candidate in "${DROPCAST_BIN:-}" "$home/${builds[0]}/bin/dropcast" \
    "$home/${builds[1]}/bin/dropcast" "$home/../../bin/dropcast"; do
    [[ ! -x $candidate ]] || { echo "$candidate" && return; }
  done
  echo "dropcast: error: dropcast is not built. Run launch/setup.sh on the login node" >&2
  return 1
}

program=$(find_program)

# launch RANKS ARGS... becomes `dropcast ARGS` on that many of the job's tasks. It uses srun where
# Slurm's PMIx loads and mpirun elsewhere, unless DROPCAST_LAUNCHER names one. Both pass SIGUSR1 on.
launch() {
  local ranks=$1 launcher=${DROPCAST_LAUNCHER:-mpirun} mpi=--mpi=${SLURM_MPI_TYPE:-pmix}
  shift
  # srun --mpi=list names plug-ins without loading them.
  if [[ -z ${DROPCAST_LAUNCHER:-} && $mpi == --mpi=pmix* ]] && srun "$mpi" true &>/dev/null </dev/null; then
    launcher=srun
  fi
  [[ $launcher == srun ]] || exec "$program-mpirun" -n "$ranks" "$@"
  local per_node=$(((SLURM_NTASKS + SLURM_JOB_NUM_NODES - 1) / SLURM_JOB_NUM_NODES))
  # Some srun don't inherit --cpus-per-task. Where the job has none, it would undo --cpus-per-gpu and --exclusive.
  exec srun "$mpi" --kill-on-bad-exit=1 --ntasks="$ranks" \
    --nodes=$(((ranks + per_node - 1) / per_node)) ${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"} \
    "$program" "$@"
}
