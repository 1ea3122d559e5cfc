seed: 2
run_dir: runs/study/model=cnn,data.level=0,augment=true,optimizer.lr=0.01,callbacks.augment=false,callbacks.blocks.enabled=false,seed=2
data_dir: data
resume: false
trust: false
sweep: study
batch_size: 8
loss: null
augment: true
train_fraction: 1.0
subset_seed: 0
checkpoint_every_n_steps: null
model:
  group: c4
  match: width
  width: 16
  parameters: null
  init: steerable
  depth: 5
  kernel_size: 3
  pool_after: []
  activation: silu
  norm: auto
  separable: auto
  dropout: 0.0
  alpha: 0.001
  penalty: l1
  name: cnn
  layer:
    _target_: equidyn.models.PlainConv
optimizer:
  name: adam
  lr: 0.01
  weight_decay: 0.0
  momentum: null
  schedule: cosine
  decay: 0.9
  decay_every_n_epochs: 1
  warmup_steps: 0
early_stopping:
  patience: 10
  min_delta: 0.0
trainer:
  max_steps: 360
  max_epochs: -1
  accelerator: auto
  devices: 1
  deterministic: true
  log_every_n_steps: 15
  val_check_interval: 45
  check_val_every_n_epoch: null
  num_sanity_val_steps: -1
  enable_progress_bar: true
  enable_model_summary: false
data:
  _target_: equidyn.data.smoke_plumes
  level: 0
  resolution: 24
  rollout: 6
  train_rollout: 1
  source: simulated
  mirror: null
task:
  name: forecast
  inputs:
  - vector
callbacks:
  every_n_steps: 100
  every_n_epochs: null
  per_decade: null
  at_steps: null
  at_best: null
  budget: auto
  examples: 32
  batch_size: null
  mode: train
  loss: total
  augment: false
  seed: 0
  hessian:
    _target_: equidyn.probes.HessianSpectrum
    enabled: false
    share: 12
    k: 5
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
    enabled: false
    share: 4
    examples: 128
  equivariance:
    _target_: equidyn.probes.Equivariance
    enabled: true
    examples: 116
    batch_size: 29
    at_steps:
    - 0
    - 1
    - 5
    - 15
    - 45
    - 90
    - 180
    - 360
    - 720
    - 1200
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
    enabled: true
    curvature: false
    examples: 116
    batch_size: 29
    at_steps:
    - 0
    - 1
    - 5
    - 15
    - 45
    - 90
    - 180
    - 360
    - 720
    - 1200
  whole:
    _target_: equidyn.probes.SymmetrySplit
    enabled: true
    k: 1
    tol: 0.1
    layers: false
    examples: 8
    batch_size: 8
    at_steps:
    - 0
    - 45
    - 360
    - 1200
  blocks:
    _target_: equidyn.probes.SymmetrySplit
    enabled: false
    curvature: false
    layer_curvature: true
    tol: 0.1
    max_matvecs: 60
    examples: 8
    batch_size: 8
    at_steps:
    - 45
logger:
  name: none
experiment: study_smoke_width
scale: laptop
