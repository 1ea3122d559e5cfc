# @package _global_
# Sets nothing about the data, so it suits any data=<name>.
experiment: custom

optimizer: {lr: 3.0e-3}
trainer: {max_steps: 1000}
callbacks: {auto_interval: 200}
