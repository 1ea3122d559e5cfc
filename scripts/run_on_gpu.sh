#!/bin/sh
# Builds, tests and benchmarks the kernels on a machine with a GPU, torch, CMake and nvcc, and no network.
# Run `make gpu-wheels` somewhere with a network first, and copy the checkout together with build/gpu-wheels.
# With the argument `cpu`, it rehearses the same steps without a GPU. Later arguments go to the benchmark.
set -eu
. "$(dirname "$0")/separate_build.sh"
device=${1:-cuda}
[ $# -eq 0 ] || shift

if [ ! -d build/gpu-wheels ]; then
  echo "build/gpu-wheels is missing. Run 'make gpu-wheels' on a machine with a network, and copy it here." >&2
  exit 1
fi
if [ "$device" = cuda ]; then
  CUDAARCHS=${CUDAARCHS:-$("$PYTHON" -c '
import sys, torch
if not torch.cuda.is_available():
    sys.exit("torch sees no GPU. Name a Python with a CUDA build of torch in PYTHON.")
print("%d%d" % torch.cuda.get_device_capability())')}
  export CUDAARCHS
fi

use_folder build/gpu-site
"$PYTHON" -m pip install --quiet --no-index --find-links build/gpu-wheels --target "$site" \
  scikit-build-core nanobind pytest hypothesis
EQUIDYN_CUDA=ON "$PYTHON" -m pip install --quiet --no-index --no-build-isolation --no-deps --upgrade --target "$site" .
run_tests
if [ "$device" = cuda ]; then benchmark=gpu; else benchmark=run; fi
run_python "benchmarks/ops/$benchmark.py" "$@"
