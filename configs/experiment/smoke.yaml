# @package _global_
experiment: smoke

optimizer: {lr: 3.0e-3}
trainer: {max_steps: 1000}
callbacks: {every_n_steps: 200}
