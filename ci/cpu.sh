#!/usr/bin/env bash
# Everything that needs no GPU, from a fresh clone. Arguments go to nox.
set -euo pipefail
cd "$(dirname "$0")/.."

export SHIM_TORCH="${SHIM_TORCH:-torch==2.13.0}"
export CUDAARCHS="${CUDAARCHS:-75}"  # the oldest generation alone: nothing here runs the GPU's code

python3 -m venv .nox/runner
.nox/runner/bin/python -m pip install --quiet nox
exec .nox/runner/bin/python -m nox "$@"
