# The eigensolver's benchmarks. The Makefile includes this file, and defines PYTHON and `setup`.
.PHONY: benchmark-curvature benchmark-eigensolver benchmark-tracking benchmark-tracking-peers

# The peers need torchvision and so its torch, and get an environment of their own.
benchmark-curvature:
	python3 -m venv build/peers
	build/peers/bin/pip install torch==2.14.1 torchvision==0.29.1 scikit-learn "scipy>=1.17" \
		pyhessian==0.1 curvlinops-for-pytorch==3.0.1 hessian-eigenthings==1.0.0a5 .
	build/peers/bin/python benchmarks/curvature/run.py --out benchmarks/results

benchmark-eigensolver: setup
	$(PYTHON) benchmarks/curvature/reliability.py
	$(PYTHON) benchmarks/curvature/memory.py

# These peers run on the project's torch. Without --no-deps, curvlinops would fetch torchvision and another.
TRACKING_PACKAGES = build/tracking-packages
$(TRACKING_PACKAGES): | setup
	$(PYTHON) -m pip install --target $@.partial "numpy<2" transformers==5.27.1
	$(PYTHON) -m pip install --target $@.partial --no-deps einconv einops linear_operator opt-einsum \
		pyhessian==0.1 curvlinops-for-pytorch==3.0.1 hessian-eigenthings==1.0.0a5
	mv $@.partial $@

benchmark-tracking: $(TRACKING_PACKAGES)
	PYTHONPATH=$< $(PYTHON) benchmarks/curvature/tracking_accuracy.py --out benchmarks/results

benchmark-tracking-peers: $(TRACKING_PACKAGES)
	PYTHONPATH=$< $(PYTHON) benchmarks/curvature/tracking_peers.py $(PEERS_OPTIONS)
