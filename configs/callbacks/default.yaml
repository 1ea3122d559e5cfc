# Each probe's own section may override these three.
every_n_steps: 100
examples: 32
batch_size: null # the training size; without batch norm, at most a quarter of the examples

mode: train # or eval
loss: total # or task, or penalty
seed: 0 # of the measuring set, which so stays the same from run to run

hessian:
  _target_: equidyn.probes.HessianSpectrum
  enabled: true
  k: 5
  tol: 1.0e-2
  max_matvecs: null
  bottom: false

sharpness:
  _target_: equidyn.probes.Sharpness
  enabled: true
  directions: 5
  distances: [0.1, 0.4, 0.7, 1.0]
  paired: false
  radius: 0.05
  adaptive_radius: 0.5
  ascent_steps: 10

gradient_noise:
  _target_: equidyn.probes.GradientNoise
  enabled: true
  examples: 128

equivariance:
  _target_: equidyn.probes.Equivariance
  enabled: true
