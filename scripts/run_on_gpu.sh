#!/bin/sh
# Proves equidyn on a machine with a GPU and no network: see docs/gpu.md, or give --help.
# Run `make gpu-wheels` somewhere with a network first, and copy the checkout together with build/gpu-wheels.
PYTHONPATH=$(cd "$(dirname "$0")" && pwd)${PYTHONPATH:+:$PYTHONPATH} exec "${PYTHON:-python3}" -m gpu_proof "$@"
