#!/usr/bin/env bash
# A scaling study on 1, 2, 4, ... of the job's tasks. The arguments are those of launch/sweep.sh:
#   sbatch --nodes=4 --ntasks-per-node=4 --gpus-per-node=4 slurm/scaling.sbatch strong study --model ...
#SBATCH --job-name=dropcast-scaling
#SBATCH --ntasks-per-node=1
set -euo pipefail

# Slurm runs a copy of this script, and knows where the original is.
original=$(scontrol show job "${SLURM_JOB_ID:?submit this with sbatch}" | sed -n 's/^ *Command=//p' | sed 's/\(\.sbatch\) .*/\1/')
# shellcheck source=slurm/common.sh
source "${DROPCAST_HOME:-$(dirname "$original")/..}/slurm/common.sh"

# shellcheck source=launch/sweep.sh
source "${DROPCAST_HOME:-$(dirname "$original")/..}/launch/sweep.sh"
sweep "$SLURM_NTASKS" "$@"
