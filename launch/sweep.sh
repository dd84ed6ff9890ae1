#!/usr/bin/env bash
# A scaling study: the same job on 1, 2, 4, ... ranks, then a table, a CSV and a plot.
set -euo pipefail

sweep_usage() {
  cat <<'TEXT'
Usage: launch/sweep.sh -n RANKS [--hosts A,B] strong|weak FOLDER [OPTIONS OF dropcast run]

strong keeps the job as it is. weak gives each rank --samples (30) samples.
Each rank gets one thread, unless you give --threads.
TEXT
}

# sweep RANKS strong|weak FOLDER OPTIONS..., through a function `launch RANKS ARGS...`.
sweep() {
  [[ $# -ge 3 && $1 =~ ^[1-9][0-9]*$ && ($2 == strong || $2 == weak) ]] || { sweep_usage >&2 && exit 2; }
  local most=$1 kind=$2 folder=$3 samples=30 options=() runs=() ranks
  shift 3
  [[ ${1:-} != run ]] || shift
  [[ " $* " == *" --threads"* ]] || options+=(--threads 1)
  while (($#)); do
    if [[ $kind == weak && $1 == --samples ]]; then
      samples=$2 && shift
    elif [[ $kind == weak && $1 == --samples=* ]]; then
      samples=${1#*=}
    else
      options+=("$1")
    fi
    shift
  done
  for ((ranks = 1; ; ranks = ranks * 2 < most ? ranks * 2 : most)); do
    local size=()
    [[ $kind == strong ]] || size=(--samples $((samples * ranks)))
    runs+=("$folder/ranks-$ranks")
    (launch "$ranks" run "${options[@]}" "${size[@]}" --out "${runs[-1]}")
    ((ranks < most)) || break
  done
  (launch 1 scaling "${runs[@]}" --out "$folder" --overwrite)
}

if [[ ${BASH_SOURCE[0]} == "$0" ]]; then
  [[ ${1:-} == -n && $# -ge 2 ]] || { sweep_usage >&2 && exit 2; }
  most=$2 hosts=()
  shift 2
  [[ ${1:-} != --host* ]] || { hosts=("$1" "${2:-}") && shift 2; }
  launch() { "$(dirname "$0")/mpirun.sh" "${hosts[@]}" -n "$@"; }
  sweep "$most" "$@"
fi
