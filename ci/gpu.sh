#!/usr/bin/env bash
# Builds, tests and benchmarks on a GPU machine that has no network and no nox.
#
#   ci/gpu.sh [STAGE...]    stages: build tests matrix sanitize examples benchmarks (default: all)
#
# python3 must already have torch, the build requirements (torch's dlpack.h stands in for apache-tvm-ffi's) and the
# `test` extra. Results go to $REPORTS. Every stage runs, and the exit status says whether all of them passed.
set -uo pipefail
cd "$(dirname "$0")/.."
REPORTS=${REPORTS:-reports}
WORKERS=${WORKERS:-8}
export PYTHONPATH="$PWD/build/site${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1
mkdir -p "$REPORTS"

build() {
  python3 -m pip install --quiet --no-index --no-build-isolation --no-deps --upgrade --target build/site . &&
    python3 -m shim info
}

tests() {
  python3 -m pytest tests --require-gpu -m gpu -n "$WORKERS" -q --tb=short
}

matrix() {
  python3 -m pytest matrix --require-gpu -n "$WORKERS" -q --tb=short --report "$REPORTS/matrix"
}

sanitize() {
  # Without torch's caching allocator, each tensor ends where its allocation does.
  local check=(compute-sanitizer --error-exitcode 1 --kernel-name kns=shim)
  local run=(python3 -m pytest --require-gpu -m gpu -q --tb=short tests/kernels/test_rules.py tests/kernels/test_scalars.py)
  local memcheck=(env PYTORCH_NO_CUDA_MEMORY_CACHING=1 "${check[@]}" --tool memcheck "${run[@]}")
  # Under memcheck the test with twelve threads stalls after other tests, so it has a process of its own.
  "${memcheck[@]}" -k "extension and not strided and not threads_train" &&
    "${memcheck[@]}" -k "extension and threads_train" &&
    "${check[@]}" --tool racecheck "${run[@]}" -k "extension and (clip_factor or (contiguous and (norms or True-True-3)))"
}

examples() {
  python3 examples/digits.py && python3 examples/darts_search.py
}

benchmarks() {
  python3 -m benchmarks --out "$REPORTS"
}

status=0
[ $# -gt 0 ] || set -- build tests matrix sanitize examples benchmarks
for stage; do
  if ! declare -F "$stage" >/dev/null; then
    echo "There is no stage '$stage'. The stages are: build tests matrix sanitize examples benchmarks." >&2
    exit 2
  fi
  SECONDS=0
  if "$stage"; then echo "== $stage passed in $SECONDS s"; else echo "== $stage FAILED in $SECONDS s"; status=1; fi
done
exit $status
