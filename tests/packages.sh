#!/usr/bin/env bash
# The two ways to install that compile dropcast again, each from a clone of the last commit and run
# once that clone is gone: tests/packages.sh [conda] [fetch]
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/../launch/common.sh"

DROPCAST_FLAVOUR=cpu "$root/launch/setup.sh"
tools=$(environment_folder)/cpu
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
export PYTHONPATH=$root/python
"$tools/bin/python" "$root/launch/demo_model.py" .
"$tools/bin/python" -c 'import numpy; numpy.save("ones", numpy.ones((4, 1, 8, 8), "float32"))'
"$root/build/bin/dropcast" run --model model.pt2 --input ones.npy --out expected --quiet

expect_results() {
  "$tools/bin/python" -c 'import sys, numpy
numpy.testing.assert_allclose(*(numpy.load(f"{name}/mean.npy") for name in sys.argv[1:]), 1e-4, 1e-4)' "$1" expected
  echo "dropcast: $1 gives the results of the checkout's build"
}

check_conda() {
  make_environment packaging
  git clone --quiet "$root" clone
  PATH=$(environment_folder)/packaging/bin:$PATH rattler-build build --recipe clone/conda \
    --channel conda-forge --output-dir channel
  rm -rf clone channel/bld
  "$(find_conda)" create --yes --quiet --prefix "$scratch/installed" --override-channels \
    --channel "file://$scratch/channel" --channel conda-forge dropcast
  env -i HOME="$scratch" PATH=/usr/bin:/bin installed/share/dropcast/launch/mpirun.sh -n 2 run \
    --model model.pt2 --input ones.npy --out conda
  expect_results conda
  DROPCAST_BIN=$scratch/installed/bin/dropcast "$tools/bin/python" -m pytest --quiet \
    "$root/tests/test_docs.py::test_the_commands_of_a_page"
}

check_fetch() {
  git clone --quiet "$root" clone
  git -C clone branch --force fetched
  cp -r clone/tests/consumer consumer
  mapfile -t options < <(toolchain_options "$tools")
  PATH=$tools/bin:$PATH cmake -S consumer -B consumer/build -G Ninja "${options[@]}" -DMPI_HOME="$tools" \
    -DDROPCAST_GIT_URL="file://$scratch/clone" -DDROPCAST_GIT_TAG=fetched
  rm -rf clone
  "$tools/bin/cmake" --build consumer/build --parallel "$(compile_jobs)" --target consumer
  "$tools/bin/mpirun" --allow-run-as-root --map-by :OVERSUBSCRIBE -n 3 consumer/build/consumer model.pt2 fetch
  expect_results fetch
}

(($#)) || set -- conda fetch
for way in "$@"; do
  case $way in
    conda) check_conda ;;
    fetch) check_fetch ;;
    *) die "$way is neither conda nor fetch" 2 ;;
  esac
done
