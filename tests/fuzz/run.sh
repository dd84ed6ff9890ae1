#!/usr/bin/env bash
# Fuzzes the file readers under ASan and UBSan: tests/fuzz/run.sh [SECONDS]
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../launch/common.sh"

make_environment cpu
make_environment lint
prefix=$root/.env/cpu
mkdir -p "$root/build-fuzz"
cd "$root/build-fuzz"
PYTHONPATH=$root/python "$prefix/bin/python" "$root/tests/fuzz/seeds.py"
printf '#include "%s"\n' "$root"/src/{support/{file,tensors}.cpp,data/*.cpp,model/*.cpp} \
  "$root/tests/fuzz/readers.cpp" >unit.cpp
"$root/.env/lint/bin/clang++" -std=c++20 -O1 -gline-tables-only -w unit.cpp -o fuzz \
  -fsanitize=fuzzer,address,undefined -fno-sanitize=vptr,function -fno-sanitize-recover=undefined \
  -I "$root/src" -I "$root/include" -isystem "$prefix/include" -L "$prefix/lib" \
  -isystem "$prefix/include/torch/csrc/api/include" -Wl,-rpath,"$prefix/lib" \
  -Wl,--allow-shlib-undefined -ltorch_cpu -lc10 -lfmt -lzip -lpng -ljpeg
UCX_MEM_EVENTS=no OMP_NUM_THREADS=1 ASAN_OPTIONS=detect_leaks=0:detect_container_overflow=0 \
  ./fuzz corpus -max_total_time="${1:-600}" -max_len=20000 -timeout=10 -rss_limit_mb=4096
