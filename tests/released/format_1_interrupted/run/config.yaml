seed: 0
run_dir: run
data_dir: data
resume: false
trust: false
sweep: null
batch_size: 4
loss: null
augment: false
train_fraction: 1.0
subset_seed: 0
checkpoint_every_n_steps: null
model:
  group: c4
  match: width
  width: 4
  parameters: null
  init: default
  depth: 2
  kernel_size: 3
  pool_after: []
  activation: silu
  norm: auto
  separable: auto
  dropout: 0.0
  alpha: 0.001
  penalty: l1
  name: relaxed_group
  layer:
    _target_: equidyn.models.RelaxedGroupConv
    banks: 3
optimizer:
  name: adam
  lr: 0.003
  weight_decay: 0.0
  momentum: null
  schedule: cosine
  decay: 0.9
  decay_every_n_epochs: 1
  warmup_steps: 0
early_stopping:
  patience: null
  min_delta: 0.0
trainer:
  max_steps: 6
  max_epochs: -1
  accelerator: auto
  devices: 1
  deterministic: true
  log_every_n_steps: 2
  val_check_interval: 3
  check_val_every_n_epoch: null
  num_sanity_val_steps: -1
  enable_progress_bar: false
  enable_model_summary: false
data:
  _target_: equidyn.data.fields
  path: waves.npy
  key: null
  axes: tcyx
  channels: null
  labels: null
  split: time
  val_fraction: 0.15
  test_fraction: 0.15
  rollout: 1
  train_rollout: 1
  patch: null
  stride: null
  task:
    name: forecast
    inputs:
    - scalar
    dimensions: 2
    frames: 1
    factor: 4
    classes: null
    periodic: false
task:
  name: forecast
  inputs:
  - scalar
  dimensions: 2
  frames: 1
  factor: 4
  classes: null
  periodic: false
callbacks:
  every_n_steps: 3
  every_n_epochs: null
  per_decade: null
  at_steps: null
  at_best: null
  budget: null
  examples: 8
  batch_size: null
  mode: train
  loss: total
  augment: null
  seed: 0
  hessian:
    _target_: equidyn.probes.HessianSpectrum
    enabled: true
    share: 12
    k: 1
    tol: 0.01
    max_matvecs: null
    bottom: false
    gradient_share: true
  sharpness:
    _target_: equidyn.probes.Sharpness
    enabled: false
    share: 10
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
    share: 4
    examples: 12
  equivariance:
    _target_: equidyn.probes.Equivariance
    enabled: true
  trace:
    _target_: equidyn.probes.HessianTrace
    enabled: false
  density:
    _target_: equidyn.probes.SpectralDensity
    enabled: false
  batch_spectra:
    _target_: equidyn.probes.BatchSpectra
    enabled: false
  gauss_newton:
    _target_: equidyn.probes.HessianSpectrum
    enabled: false
    matrix: gauss_newton
    outputs: network
  stability:
    _target_: equidyn.probes.Stability
    enabled: false
  norms:
    _target_: equidyn.probes.LayerNorms
    enabled: false
  batch_sharpness:
    _target_: equidyn.probes.BatchSharpness
    enabled: false
  landscape:
    _target_: equidyn.probes.LossLandscape
    enabled: false
  hessian_noise:
    _target_: equidyn.probes.HessianNoise
    enabled: false
    examples: 128
  noise_spectrum:
    _target_: equidyn.probes.NoiseSpectrum
    enabled: false
    examples: 128
  rotation:
    _target_: equidyn.probes.RotationEquivariance
    enabled: false
  lie:
    _target_: equidyn.probes.LieDerivative
    enabled: false
  non_equivariant_loss:
    _target_: equidyn.probes.NonEquivariantLoss
    enabled: false
  filter:
    _target_: equidyn.probes.FilterSpectrum
    enabled: false
  filter_scaled:
    _target_: equidyn.probes.FilterSpectrum
    enabled: false
    scaled: true
  split:
    _target_: equidyn.probes.SymmetrySplit
    enabled: false
logger:
  name: none
experiment: custom
scale: laptop
