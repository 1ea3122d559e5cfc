# With auto, a probe is measured every auto_interval steps, or as the `auto` keys of its section say: at most
# so many `measurements` after step 0, at least `interval` steps apart, with any other key as an argument.
# They count for nothing under a schedule or a budget of your own, or with `measurements: null`.
auto_interval: 100

# Each probe's own section may override these eight.
every_n_steps: auto
every_n_epochs: null
per_decade: null # logarithmic: so many steps for each factor of ten
at_steps: null # a list: these steps and no others
at_best: null # true also measures the weights that early stopping tests, as best/<metric>
budget: auto # a share of the training work, or null; auto is 0.2 in a run of over 2,500 steps
examples: 32
batch_size: null # the training size; without batch norm, at most a quarter of the examples

mode: train # or eval
loss: total # or task, or penalty
augment: null # as in training; false measures an augmented run on the same examples as any other
seed: 0 # of the measuring set, which so stays the same from run to run

tracked:
  _target_: equidyn.probes.TrackedSpectrum
  enabled: true
  auto: {measurements: 152, interval: 6}
  share: 12 # of the budget; the default is 1
  examples: null # one training batch
  at_best: false
  audit_factor: 4 # the larger audits take so many times the examples

update:
  _target_: equidyn.probes.UpdateCurvature
  enabled: true
  auto: {measurements: 152, interval: 6}
  share: 3
  examples: null
  at_best: false

hessian:
  _target_: equidyn.probes.HessianSpectrum
  enabled: true
  auto: {measurements: 2}
  share: 12
  k: 5
  tol: 1.0e-2
  max_matvecs: null
  bottom: false
  gradient_share: true

sharpness:
  _target_: equidyn.probes.Sharpness
  enabled: true
  auto: {measurements: 20, warm_start: true, worst_only_between: true, merge_batches: true}
  share: 10
  directions: 5
  distances: [0.1, 0.4, 0.7, 1.0]
  paired: false
  radius: 0.05
  adaptive_radius: 0.5
  ascent_steps: 10

gradient_noise:
  _target_: equidyn.probes.GradientNoise
  enabled: true
  auto: {measurements: 20}
  share: 4
  examples: 128

equivariance:
  _target_: equidyn.probes.Equivariance
  enabled: true
  auto: {measurements: 20}

# Off unless enabled. Any argument of a probe may be set, whether it is listed here or not.
trace: {_target_: equidyn.probes.HessianTrace, enabled: false}
density: {_target_: equidyn.probes.SpectralDensity, enabled: false}
batch_spectra: {_target_: equidyn.probes.BatchSpectra, enabled: false}
gauss_newton: {_target_: equidyn.probes.HessianSpectrum, enabled: false, matrix: gauss_newton, outputs: network}
stability: {_target_: equidyn.probes.Stability, enabled: false}
tracked_stability: {_target_: equidyn.probes.TrackedSpectrum, enabled: false, preconditioned: true, examples: null, at_best: false, auto: {measurements: 152, interval: 6}}
tracked_filter: {_target_: equidyn.probes.TrackedSpectrum, enabled: false, coordinates: filter, examples: null, at_best: false, auto: {measurements: 152, interval: 6}}
norms: {_target_: equidyn.probes.LayerNorms, enabled: false}
batch_sharpness: {_target_: equidyn.probes.BatchSharpness, enabled: false}
landscape: {_target_: equidyn.probes.LossLandscape, enabled: false}
hessian_noise: {_target_: equidyn.probes.HessianNoise, enabled: false, examples: 128}
noise_spectrum: {_target_: equidyn.probes.NoiseSpectrum, enabled: false, examples: 128}
rotation: {_target_: equidyn.probes.RotationEquivariance, enabled: false}
lie: {_target_: equidyn.probes.LieDerivative, enabled: false}
attribution: {_target_: equidyn.probes.LieAttribution, enabled: false}
non_equivariant_loss: {_target_: equidyn.probes.NonEquivariantLoss, enabled: false}
filter: {_target_: equidyn.probes.FilterSpectrum, enabled: false}
filter_scaled: {_target_: equidyn.probes.FilterSpectrum, enabled: false, scaled: true}
split: {_target_: equidyn.probes.SymmetrySplit, enabled: false}
irreps: {_target_: equidyn.probes.IrrepSpectrum, enabled: false}
