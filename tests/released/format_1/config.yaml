seed: 0
run_dir: runs/format_1
data_dir: data
batch_size: 8
checkpoint_every_n_steps: null
model:
  group: c4
  match: parameters
  width: 8
  depth: 3
  kernel_size: 3
  pool_after: []
  activation: silu
  norm: none
  dropout: 0.0
  alpha: 0.001
  penalty: l1
  name: relaxed_group
  layer:
    _target_: equidyn.models.RelaxedGroupConv
    banks: 3
optimizer:
  lr: 0.003
  weight_decay: 0.0
  schedule: cosine
trainer:
  max_steps: 6
  max_epochs: -1
  accelerator: cpu
  devices: 1
  deterministic: true
  log_every_n_steps: 2
  val_check_interval: 4
  check_val_every_n_epoch: null
  num_sanity_val_steps: -1
  enable_progress_bar: false
  enable_model_summary: false
data:
  _target_: equidyn.data.smoke_plumes
  level: 0
  resolution: 12
  rollout: 6
  train_rollout: 1
task:
  name: forecast
  inputs:
  - vector
callbacks:
  every_n_steps: 4
  examples: 8
  batch_size: null
  mode: train
  loss: total
  seed: 0
  hessian:
    _target_: equidyn.probes.HessianSpectrum
    enabled: true
    k: 5
    tol: 0.01
    max_matvecs: null
    bottom: false
  sharpness:
    _target_: equidyn.probes.Sharpness
    enabled: true
    directions: 5
    distances:
    - 0.1
    - 0.4
    - 0.7
    - 1.0
    paired: false
    radius: 0.05
    adaptive_radius: 0.5
    ascent_steps: 10
  gradient_noise:
    _target_: equidyn.probes.GradientNoise
    enabled: true
    examples: 12
  equivariance:
    _target_: equidyn.probes.Equivariance
    enabled: true
logger:
  name: none
scale: laptop
experiment: quick
