# BASE_PYTHON makes the environment. TORCH is installed only if that Python has no torch 2.11 or later.
BASE_PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
PYTHON = $(VENV)/bin/python
# Without escnn, `group` is the strictly equivariant model. They train side by side, so the slowest goes first.
QUICKSTART_MODELS ?= $(if $(shell $(PYTHON) -m pip show escnn 2>/dev/null),steerable,group) relaxed_group cnn
# Further config keys for those runs.
QUICKSTART_KEYS ?=

.PHONY: quickstart setup test lint docs benchmark-overhead benchmark-models benchmark-runs

quickstart: setup
	@set -e; name=quickstart-$$(date +%Y%m%d-%H%M%S); \
	set -- $(QUICKSTART_MODELS); models=$$(IFS=,; echo "$$*"); \
	$(PYTHON) -m src.train -m experiment=quick model=$$models $(QUICKSTART_KEYS) run_dir=runs/$$name >/dev/null; \
	echo; $(PYTHON) -m equidyn report runs/$$name --out reports/$$name

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml CMakeLists.txt scripts/make_env.py scripts/patch_escnn.py $(shell find csrc -type f)
	$(BASE_PYTHON) scripts/make_env.py $(VENV) "$(TORCH)"
	touch $@

test: setup
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest --numprocesses 2 --dist worksteal

lint: setup
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(VENV)/bin/lint-imports

docs: setup
	rm -rf site
	$(PYTHON) scripts/build_docs.py

benchmark-overhead: setup
	for model in cnn group; do \
		$(PYTHON) benchmarks/overhead.py --tracker model=$$model && $(PYTHON) benchmarks/overhead.py model=$$model || exit; \
	done

benchmark-models: setup
	$(PYTHON) benchmarks/models/speed.py
	$(PYTHON) benchmarks/models/winograd.py
	$(PYTHON) benchmarks/models/resampling.py

benchmark-runs: setup
	$(PYTHON) benchmarks/load_runs.py

include kernels.mk benchmarks/curvature/curvature.mk
