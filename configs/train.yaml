# Later entries win: an experiment overrides the groups, and the command line overrides everything.
defaults:
  - _self_
  - data: smoke
  - model: cnn
  - callbacks: default
  - logger: none
  - scale: laptop
  - experiment: quick

seed: 0
run_dir: null # a fresh folder under runs/
data_dir: data
batch_size: 8
checkpoint_every_n_steps: null # besides last.ckpt and best.ckpt

model:
  group: c4
  match: parameters # or width: what is equal between models
  width: 32 # hidden channels of the plain CNN that the others are matched to
  init: default # or equivariant, or steerable: start with the filters of that strict network
  depth: 5
  kernel_size: 3
  pool_after: [] # the layers, counted from 1, after which the image is halved
  activation: silu # smooth, so that the Hessian sees all the curvature there is
  norm: none
  dropout: 0.0
  alpha: 1.0e-3 # the weight of the relaxed models' penalty
  penalty: l1

optimizer: # Adam
  lr: 1.0e-3
  weight_decay: 0.0
  schedule: cosine

trainer: # any other argument of Lightning's Trainer may be added
  max_steps: -1
  max_epochs: -1
  accelerator: auto
  devices: 1
  deterministic: true
  log_every_n_steps: 10
  val_check_interval: 50
  check_val_every_n_epoch: null
  num_sanity_val_steps: -1 # the whole validation set, as step 0
  enable_progress_bar: true
  enable_model_summary: false
