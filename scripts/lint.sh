#!/usr/bin/env bash
# Checks all C, Python and shell code. `make lint` first prepares build/ and .venv/test for it.
set -euo pipefail
cd "$(dirname "$0")/.."

all_c_files() {
    find cli deploy kernels lib server tests worker -regex '.*\.\(c\|h\|cpp\|hpp\|cu\|cuh\)'
}

# Neither generated code nor the kernels of another architecture.
compiled_c_files() {
    grep -oP '"file": "\K[^"]+\.c(?=")' build/compile_commands.json |
        grep -vF "$PWD/build/" | sort -u
}

# The analyzer follows this many states in a function. Its own default, 225000, takes thrice as long.
nodes=${ANALYZER_NODES:-10000}

set -x
all_c_files | xargs -d '\n' clang-format-19 --dry-run --Werror
.venv/test/bin/ruff check
.venv/test/bin/ruff format --check
.venv/test/bin/mypy
.venv/test/bin/python scripts/check_circles.py build
find deploy scripts tests -name '*.sh' -exec shellcheck .ci/{run,install-cuda,check-skips} tests/fuzz/run {} +
# Without carets, clang does not print a count of the system headers' warnings for each file.
compiled_c_files | xargs -d '\n' -n 4 -P "$(nproc)" \
    clang-tidy-19 -p build --quiet --extra-arg=-fno-caret-diagnostics \
    --extra-arg={-Xclang,-analyzer-config,-Xclang,"max-nodes=$nodes"}
