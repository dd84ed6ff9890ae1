#!/usr/bin/env bash
# Times dropcast beside its peers: bench/run.sh [speed | gpu | samplers | loading | questions | features | learning | weights | volumes | texts] [--help]
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/../launch/common.sh"

"$root/launch/setup.sh"
kind=$(flavour)
peers=$root/.env/bench
if ! cmp -s "$root/bench/requirements.txt" "$peers/requirements.txt"; then
  "$root/.env/$kind/bin/python" -m venv "$peers"
  "$peers/bin/pip" install --quiet -r "$root/bench/requirements.txt"
  cp "$root/bench/requirements.txt" "$peers/"
fi
script=speed
if [[ -f $root/bench/${1:-}.py ]]; then
  script=$1 && shift
fi
DROPCAST_BIN=$(build_folder "$kind")/bin/dropcast PYTHONPATH=$root/python \
  exec "$peers/bin/python" "$root/bench/$script.py" "$@"
