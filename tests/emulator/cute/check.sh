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
for side in OURS CUTE; do
    nvcc -std=c++17 -arch=compute_80 -ptx -DWITH_$side -I "$here/../../.." -isystem "$headers" \
        "$here/wrappers.cu" -o "$work/$side.ptx"
    # CuTe's cp.async also has a hint to prefetch.
    sed -i 's/\.L2::128B//' "$work/$side.ptx"
done
for architecture in sm_80 sm_90; do
    for side in OURS CUTE; do
        ptxas -arch=$architecture "$work/$side.ptx" -o "$work/$side.cubin"
        for wrapper in mma ldmatrix ldmatrix_trans cp_async; do
            readelf --hex-dump=.text.use_$wrapper "$work/$side.cubin" 2>/dev/null | grep 0x
        done >"$work/$side.code"
    done
    diff "$work/OURS.code" "$work/CUTE.code"
    echo "$architecture: ptx.cuh gives CuTe's machine code"
done
