#!/usr/bin/env bash
# Leaves a wheel in build/. `make wheel` first prepares .venv/wheel for it.
set -euo pipefail
cd "$(dirname "$0")/.."

# Whatever toolkit the machine has, the module must be of the CUDA that the wheel's extra installs.
CUDA_HOME=$(.ci/install-cuda)
export CUDA_HOME CUDACXX=$CUDA_HOME/bin/nvcc

python=.venv/wheel/bin/python
rm -f build/*.whl
$python -m build --wheel --outdir build -Cbuild-dir=build/wheel -Ccmake.define.NIBBLE_PORTABLE=ON

# The oldest manylinux that has every symbol that the wheel's files need.
tag=$($python -m auditwheel show --json build/*.whl | grep -oP '"overall_tag": "\Kmanylinux\w+')
$python -m wheel tags --remove --platform-tag "$tag" build/*.whl
