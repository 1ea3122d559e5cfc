# @package _global_
experiment: smoke

optimizer: {lr: 3.0e-3}
trainer: {max_steps: 1000}
callbacks: {auto_interval: 200}
