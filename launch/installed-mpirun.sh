#!/usr/bin/env bash
# Stands in for launch/mpirun.sh in an installation, where the launcher is in bin/.
exec "$(dirname "${BASH_SOURCE[0]}")/../../../bin/dropcast-mpirun" "$@"
