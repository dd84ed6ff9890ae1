#!/usr/bin/env bash
# dropcast on several nodes. Ask for one task for each GPU:
#   sbatch --nodes=8 --ntasks-per-node=4 --gpus-per-node=4 slurm/multi-node.sbatch run --model ...
#SBATCH --job-name=dropcast
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --signal=B:USR1@120
set -euo pipefail

# Slurm runs a copy of this script, and knows where the original is.
original=$(scontrol show job "${SLURM_JOB_ID:?submit this with sbatch}" | sed -n 's/^ *Command=//p' | sed 's/\(\.sbatch\) .*/\1/')
# shellcheck source=slurm/common.sh
source "${DROPCAST_HOME:-$(dirname "$original")/..}/slurm/common.sh"

launch "$SLURM_NTASKS" "$@"
