# The keys start from their defaults in src/equidyn/config/schema.py; docs/config-keys.md lists them.
# Later entries win: an experiment overrides the groups, a scale the experiment, and the command line all.
defaults:
  - _self_
  - data: smoke
  - model: cnn
  - callbacks: default
  - logger: none
  - experiment: quick
  - scale: laptop
  - optional scale@_global_: ${scale}/${data}
