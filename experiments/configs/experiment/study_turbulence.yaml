# Super-resolving turbulence, at 3,000 parameters.
defaults:
  - override /data: turbulence

batch_size: 4
model: {group: octahedral, parameters: 3000, depth: 4}
early_stopping: {patience: 10}
trainer: {max_steps: 500, val_check_interval: 50, log_every_n_steps: 25}
