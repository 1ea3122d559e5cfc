# @package _global_
# The reference study's protocol, for a GPU. The file in paper/ that is named like the data adds its sizes.
scale: paper

model: {parameters: 600000, depth: 5, kernel_size: 3}
optimizer: {name: adam, lr: 1.0e-3, weight_decay: 4.0e-4, schedule: exponential, decay: 0.9, warmup_steps: 0}
early_stopping: {patience: 10}
trainer: {max_steps: -1, max_epochs: 100, val_check_interval: 1.0, check_val_every_n_epoch: 1}
callbacks: {every_n_steps: null, every_n_epochs: 3, budget: null}
