# @package _global_
defaults:
  - override /data: mnist

experiment: mnist

batch_size: 64
model: {pool_after: [1, 2]}
optimizer: {lr: 5.0e-3}
trainer: {max_steps: 2000, val_check_interval: 250, log_every_n_steps: 50}
callbacks:
  auto_interval: 500
  examples: 256
  gradient_noise: {examples: 2048}
