seed: 2
run_dir: runs/study/model=group,seed=2
data_dir: data
resume: false
trust: false
sweep: study
batch_size: 4
loss: null
augment: false
train_fraction: 1.0
subset_seed: 0
checkpoint_every_n_steps: null
model:
  group: octahedral
  match: width
  width: 24
  parameters: null
  init: equivariant
  depth: 4
  kernel_size: 3
  pool_after: []
  activation: silu
  norm: auto
  separable: false
  dropout: 0.0
  alpha: 0.001
  penalty: l1
  name: group
  layer:
    _target_: equidyn.models.GroupConv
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
  patience: 10
  min_delta: 0.0
trainer:
  max_steps: 500
  max_epochs: -1
  accelerator: auto
  devices: 1
  deterministic: true
  log_every_n_steps: 25
  val_check_interval: 50
  check_val_every_n_epoch: null
  num_sanity_val_steps: -1
  enable_progress_bar: true
  enable_model_summary: false
data:
  _target_: equidyn.data.turbulence
  resolution: 32
  length: 50
  anisotropy: 0.0
  seed: 0
  patch: 16
  stride: 4
  val_fraction: 0.15
  test_fraction: 0.15
  frames: 3
  factor: 4
  periodic: false
task:
  name: super_resolve
  inputs:
  - vector
  dimensions: 3
  frames: 3
  factor: 4
  periodic: false
callbacks:
  every_n_steps: 100
  every_n_epochs: null
  per_decade: null
  at_steps: null
  at_best: true
  budget: auto
  examples: 4
  batch_size: 4
  mode: train
  loss: total
  seed: 0
  hessian:
    _target_: equidyn.probes.HessianSpectrum
    enabled: true
    share: 12
    k: 5
    tol: 0.05
    max_matvecs: null
    bottom: true
    gradient_share: false
    at_steps:
    - 50
  sharpness:
    _target_: equidyn.probes.Sharpness
    enabled: true
    share: 10
    directions: 4
    distances:
    - 0.1
    - 0.4
    - 0.7
    - 1.0
    paired: true
    radius: 0.05
    adaptive_radius: 0.5
    ascent_steps: 5
    at_steps:
    - 50
  gradient_noise:
    _target_: equidyn.probes.GradientNoise
    enabled: false
    share: 4
    examples: 128
  equivariance:
    _target_: equidyn.probes.Equivariance
    enabled: false
  trace:
    _target_: equidyn.probes.HessianTrace
    enabled: false
  density:
    _target_: equidyn.probes.SpectralDensity
    enabled: true
    steps: 40
    vectors: 2
    points: 32
    at_steps: []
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
    enabled: true
    bottom: true
    tol: 0.05
    at_steps:
    - 50
  filter_scaled:
    _target_: equidyn.probes.FilterSpectrum
    enabled: true
    scaled: true
    k: 1
    at_steps:
    - 50
  split:
    _target_: equidyn.probes.SymmetrySplit
    enabled: false
logger:
  name: none
experiment: study_turbulence_width
scale: laptop
