#!/usr/bin/env bash
# Usage: check.sh VENV BUILD, where VENV has requirements.txt and BUILD is configured for tests.
# Checks the emulator's fragment layouts and ptx.cuh's machine code against NVIDIA's CuTe.
set -euo pipefail
here=$(realpath "$(dirname "$0")")
headers=$(realpath "$1"/lib/python*/site-packages/cutlass_library/source/include)
build=$2

if ! command -v nvcc >/dev/null; then
    echo "skipped: the checks against CuTe need nvcc on PATH"
    exit 0
fi

cmake -S "$here/../../.." -B "$build" --log-level=WARNING -DCUTE_HEADERS="$headers"
cmake --build "$build" --target emulator_cute
"$build/tests/emulator/suites/emulator_cute"

work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
for architecture in 80 90a; do
    for side in OURS CUTE; do
        nvcc -std=c++17 -arch=compute_$architecture -ptx -DWITH_$side -I "$here/../../.." \
            -isystem "$headers" "$here/wrappers.cu" -o "$work/$side.ptx"
        # CuTe's cp.async also has a hint to prefetch.
        sed -i 's/\.L2::128B//' "$work/$side.ptx"
        ptxas -arch=sm_$architecture "$work/$side.ptx" -o "$work/$side.cubin"
        grep -oP '\.entry \Kuse_\w+' "$work/$side.ptx" | while read -r kernel; do
            readelf --hex-dump=".text.$kernel" "$work/$side.cubin" 2>/dev/null | grep 0x
        done >"$work/$side.code"
    done
    diff "$work/OURS.code" "$work/CUTE.code"
    echo "sm_$architecture: the wrappers give CuTe's machine code"
done
