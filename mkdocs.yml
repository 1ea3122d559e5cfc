# The docs site, which `make docs` builds with Zensical. Paths count from the top of the repository:
# scripts/build_docs.py gathers the pages below, and what they link to, into `docs_dir`.
site_name: equidyn
site_description: How symmetry in a network changes its training
docs_dir: pages
use_directory_urls: false # so that the site opens from the disk

nav:
  - Start:
      - Overview: README.md
      - Tutorial: docs/tutorial.md
      - Installing: docs/install.md
      - Glossary: docs/glossary.md
  - Guides:
      - Measure your own model:
          - In a LightningModule: docs/lightning.md
          - In your training loop: docs/loop.md
          - From your Trainer to a figure: docs/own-trainer.md
      - Train and compare:
          - Train a model: docs/training.md
          - Write configs: docs/configs.md
          - Run sweeps and SLURM jobs: docs/sweeps.md
          - Search with Optuna: docs/search.md
          - Stop and resume: docs/resuming.md
          - Use several devices: docs/distributed.md
          - Log to W&B or TensorBoard: docs/wandb.md
          - Make reports: docs/reports.md
          - Draw figures for a paper: docs/figures.md
      - Extend:
          - Read your own data files: docs/own-data.md
          - Write a probe: docs/writing-a-probe.md
          - Add a data set, network or probe: docs/extending.md
  - Probes:
      - Overview: docs/probes.md
      - Standard errors: docs/uncertainty.md
      - The objective: docs/objective.md
      - Curvature: docs/curvature.md
      - Dense curves: docs/tracking.md
      - The optimiser: docs/optimiser.md
      - Sharpness: docs/sharpness.md
      - Gradient noise: docs/noise.md
      - Symmetry: docs/symmetry.md
      - Points, graphs and molecules: docs/points.md
      - The Lie derivative: docs/lie-derivative.md
      - Which symmetry breaks: docs/irreps.md
  - Reference:
      - Python:
          - equidyn: docs/reference/equidyn.md
          - equidyn.probes: docs/reference/probes.md
          - equidyn.plots: docs/reference/plots.md
          - equidyn.ops: docs/reference/ops.md
          - equidyn.study: docs/reference/study.md
          - Tools for writing probes: docs/reference/probe-tools.md
          - Data sets and layers: docs/reference/extension.md
          - The command: docs/reference/cli.md
      - Models and data:
          - Models: docs/models.md
          - Data sets: docs/data.md
          - Turbulence data: docs/turbulence.md
          - Kernels: docs/ops.md
      - Configs and runs:
          - Config keys: docs/config-keys.md
          - Config limits: docs/limits.md
          - Memory: docs/memory.md
          - The run folder: docs/runs.md
      - Papers and software: docs/references.md
  - Results:
      - The study:
          - Figures and verdicts: experiments/study.ipynb
          - Method: experiments/README.md
          - Rules for the verdicts: experiments/rules.md
          - Learned equivariance on ethanol: experiments/ethanol/README.md
      - Notebooks:
          - Comparing models: notebooks/compare_models.ipynb
          - The edge of stability: notebooks/edge_of_stability.ipynb
          - Which layers break symmetry: notebooks/lie_attribution.ipynb
          - The figures on ethanol: experiments/ethanol/figures.ipynb
      - Benchmarks:
          - Scores at the defaults: docs/results.md
          - Probe performance: docs/probe-performance.md
          - Kernel performance: docs/performance.md
  - Contributing:
      - How to contribute: CONTRIBUTING.md
      - Architecture: docs/architecture.md
      - Testing on a GPU: docs/gpu.md
      - The simulated device: docs/simulated-device.md

theme:
  font: false # no request to a font server
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - navigation.tabs

extra_css: [docs/site.css]

markdown_extensions:
  - admonition
  - def_list
  - tables
  - toc: {permalink: true, toc_depth: 3}
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: google
            # One entry may describe several arguments. tests/test_docs.py checks their names.
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            docstring_section_style: list
            filters: public
            inherited_members: true
            line_length: 90
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false
