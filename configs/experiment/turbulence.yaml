# @package _global_
defaults:
  - override /data: turbulence

experiment: turbulence

batch_size: 4
model: {group: octahedral, parameters: 3000, depth: 4}
optimizer: {lr: 3.0e-3}
trainer: {max_steps: 1000, val_check_interval: 200}
callbacks:
  auto_interval: 500
  examples: 4
  gradient_noise: {examples: 32}
