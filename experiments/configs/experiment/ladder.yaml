# Smoke on 64x64 cells, with held-out simulations. At one seed and width, all models start with the same filters,
# and share their simulations, batches and measuring sets.
defaults:
  - override /data: smoke_ensemble

batch_size: 4
data: {resolution: 64, seed: "${seed}"}
model: {match: width, init: steerable, last_gain: 0.1, alpha: 0.0}
optimizer: {warmup_steps: 20}
trainer: {max_steps: 600, val_check_interval: 600, num_sanity_val_steps: 0, log_every_n_steps: 20}
