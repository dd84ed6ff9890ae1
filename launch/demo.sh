#!/usr/bin/env bash
# From a fresh clone: builds dropcast, trains a small classifier, and evaluates it on 2 ranks.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

"$root/launch/setup.sh" "$@"
kind=$(flavour)
[[ " $* " != *" --cpu "* ]] || kind=cpu
[[ " $* " != *" --cuda "* ]] || kind=cuda
export DROPCAST_FLAVOUR=$kind
cd "$root"
PYTHONPATH=python ".env/$kind/bin/python" launch/demo_model.py demo

# On a machine with one GPU, the two ranks share it.
devices=()
if [[ $kind == cuda ]] && has_gpu && ! launch/mpirun.sh -n 2 devices >/dev/null 2>&1; then
  devices=(--devices "0,0")
fi
launch/mpirun.sh -n 2 run --model demo/model.pt2 --input demo/x.npy --labels demo/y.npy \
  --calibration-input demo/calibration_x.npy --calibration-labels demo/calibration_y.npy \
  --ood-input demo/ood_x.npy --title "Handwritten digits" \
  --task classification --samples 100 --most-uncertain 5 --out demo/results --overwrite \
  "${devices[@]}"
echo "The five least certain digits:"
cut -d, -f1-5 demo/results/most_uncertain.csv | tr , '\t' | expand -t 13
