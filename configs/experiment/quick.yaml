# @package _global_
# The smoke task, small enough for seconds.
experiment: quick

data: {resolution: 24}
model: {width: 16}
optimizer: {lr: 3.0e-3}
trainer: {max_steps: 300, val_check_interval: 25}
callbacks: {auto_interval: 50, examples: 16}
