#!/usr/bin/env bash
# What CI runs, from a fresh clone and with no GPU. Arguments go to nox, in place of that.
set -euo pipefail
cd "$(dirname "$0")/.."

python3 -m venv .nox/runner
source .nox/runner/bin/activate

pip install --quiet nox
if [ $# -gt 0 ]; then exec nox "$@"; fi
nox # the README's command, on the torch that pip chooses
nox --sessions downstream oldest kernels
