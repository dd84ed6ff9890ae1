#!/usr/bin/env bash
# Fuzzes the file readers under ASan and UBSan, each from seeds of its own and for that long:
#   tests/fuzz/run.sh [SECONDS [READER...]]
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../launch/common.sh"

make_environment cpu
make_environment lint
prefix=$root/.env/cpu
mkdir -p "$root/build-fuzz"
cd "$root/build-fuzz"
PYTHONPATH=$root/python "$prefix/bin/python" "$root/tests/fuzz/seeds.py"
printf '#include "%s"\n' "$root"/src/{support/{file,tensors,connection}.cpp,data/*.cpp,model/*.cpp} \
  "$root/tests/fuzz/readers.cpp" >unit.cpp
"$root/.env/lint/bin/clang++" -std=c++20 -O1 -gline-tables-only -w unit.cpp -o fuzz \
  -fsanitize=fuzzer,address,undefined -fno-sanitize=vptr,function -fno-sanitize-recover=undefined \
  -I "$root/src" -I "$root/include" -isystem "$prefix/include" -L "$prefix/lib" \
  -isystem "$prefix/include/torch/csrc/api/include" -Wl,-rpath,"$prefix/lib" \
  -DDROPCAST_HAS_HDF5 -Wl,--allow-shlib-undefined -ltorch_cpu -lc10 -lfmt -lz -lzip -lpng -ljpeg -lutf8proc -lhdf5
n_cores=$(nproc)
export UCX_MEM_EVENTS=no OMP_NUM_THREADS=1 ASAN_OPTIONS=detect_leaks=0:detect_container_overflow=0
seconds=${1:-600}
(($# > 1)) || set -- "$seconds" corpus/*
# shellcheck disable=SC2016 # The inner shell expands these.
basename -a "${@:2}" | xargs -P "$n_cores" -n 1 sh -c \
  './fuzz "corpus/$1" -max_total_time="$0" -max_len=20000 -timeout=10 -rss_limit_mb=4096 -artifact_prefix="$1-" \
    2>"$1.log"; status=$?; echo "$1: $(tail -n 1 "$1.log")"; exit $status' "$seconds"
