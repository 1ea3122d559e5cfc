# Targets for the compiled kernels. The Makefile includes this file, and defines PYTHON and `setup`.
.PHONY: check-cuda sanitize benchmark-ops gpu-wheels

# Compiles the CUDA kernels and checks their PTX; `make test` runs their code on the host.
# Needs no GPU. Fetches nvcc into build/ if the machine has none.
check-cuda: setup
	$(PYTHON) scripts/check_cuda.py

sanitize: setup
	PYTHON=$(PYTHON) scripts/sanitize.sh

# torchvision needs the torch that it was built for, so the peers get an environment of their own.
benchmark-ops:
	python3 -m venv build/peers
	build/peers/bin/pip install torch==2.14.1 torchvision==0.29.1
	build/peers/bin/pip install --no-deps --force-reinstall .
	OMP_PROC_BIND=true build/peers/bin/python benchmarks/ops/run.py --out benchmarks/results

# What scripts/run_on_gpu.sh needs on a machine without a network. The variables describe that machine:
# its Python, its `uname -m`, and the packages that it lacks besides the usual ones (see docs/gpu.md).
GPU_PYTHON ?= 3.12
GPU_PROCESSOR ?= x86_64
GPU_ALSO ?=
gpu-wheels: setup
	PYTHONPATH=scripts $(PYTHON) -m gpu_proof.bundle --python $(GPU_PYTHON) --processor $(GPU_PROCESSOR) --also $(GPU_ALSO)
