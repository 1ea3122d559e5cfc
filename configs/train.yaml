# Later entries win: an experiment overrides the groups, a scale the experiment, and the command line all.
defaults:
  - _self_
  - data: smoke
  - model: cnn
  - callbacks: default
  - logger: none
  - experiment: quick
  - scale: laptop
  - optional scale@_global_: ${scale}/${data}

seed: 0
run_dir: null # a fresh folder under runs/
data_dir: data
resume: false # go on with the run in run_dir
trust: false # let a checkpoint name code from outside equidyn
sweep: null # the name of the sweep that a run belongs to
batch_size: 8
loss: null # the task's own: mse, or cross_entropy for classes. Fields may also be trained on l1
augment: false # turn each training example by a random element of model.group
train_fraction: 1.0 # of the training examples; a smaller share is a subset of a larger one
subset_seed: 0 # chooses them
checkpoint_every_n_steps: null # besides last.ckpt and best.ckpt

model:
  group: c4
  match: parameters # or width: what is equal between models
  width: 32 # hidden channels of the plain CNN that the others are matched to
  parameters: null # a budget that picks the width instead
  init: default # or equivariant, or steerable: start with the filters of that strict network
  depth: 5
  kernel_size: 3
  pool_after: [] # the layers, counted from 1, after which the image is halved
  activation: silu # smooth, so that the Hessian sees all the curvature there is
  norm: auto # none in 2D, instance in 3D; or batch
  separable: auto # whether group convolutions are: in 3D only
  dropout: 0.0
  alpha: 1.0e-3 # the weight of the relaxed models' penalty
  penalty: l1

optimizer:
  name: adam # or adamw, sgd
  lr: 1.0e-3
  weight_decay: 0.0
  momentum: null # 0 for sgd; for the others it is the first beta, 0.9
  schedule: cosine # or constant, linear, exponential
  decay: 0.9 # exponential multiplies the rate by this
  decay_every_n_epochs: 1
  warmup_steps: 0

early_stopping: # when it is on, the best weights are tested and not the last
  patience: null # stop after so many validations in a row without a better val/loss
  min_delta: 0.0 # better by more than this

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
