# Super-resolving turbulence with 24 channels and dense filters in every model, so that they share filter coordinates.
defaults:
  - override /data: turbulence

batch_size: 4
model: {group: octahedral, depth: 4, match: width, width: 24, separable: false, init: equivariant, alpha: 0.0}
optimizer: {warmup_steps: 20}
trainer: {max_steps: 600, val_check_interval: 600, num_sanity_val_steps: 0, log_every_n_steps: 20}
