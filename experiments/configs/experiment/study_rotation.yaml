# The rotation set, up to frame 69. After that the strong jets lose their mirror symmetry to rounding errors,
# and on this grid they soon shrink to one erratic cell.
defaults:
  - override /data: smoke_rotation

data: {resolution: 24, length: 76}
model: {width: 16}
trainer: {max_steps: 500, val_check_interval: 500, num_sanity_val_steps: 0, log_every_n_steps: 25}
