# The rotation set. The strong plumes start to flutter near step 65, so training must reach beyond that:
# at the default length it ends at step 55, and the future test then asks for a regime that it never saw.
defaults:
  - override /data: smoke_rotation

data: {resolution: 24, length: 200}
model: {width: 16}
trainer: {max_steps: 500, val_check_interval: 500, num_sanity_val_steps: 0, log_every_n_steps: 25}
