# Curvature, sharpness and noise along a run, and more of each after epoch 3 and at the best weights.
# Steps beyond 360 are reached only at scale=paper.
defaults:
  - none
  - _self_

examples: 16
batch_size: 8

hessian: {enabled: true, k: 1, gradient_share: false, at_steps: &course [0, 5, 15, 45, 90, 180, 360, 720, 1200], at_best: true}
filter: {enabled: true, k: 1, at_steps: *course, at_best: true}
sharpness: {enabled: true, directions: 4, paired: true, ascent_steps: 5, at_steps: *course, at_best: true}
gradient_noise: {enabled: true, at_steps: *course}

filter_scaled: {enabled: true, k: 1, at_steps: [45], at_best: true}
batch_spectra: {enabled: true, examples: 32, at_steps: [45], at_best: true}
# The bottom eigenvalue lies next to the bulk, and a tighter residual would double the run's cost.
ends: {_target_: equidyn.probes.HessianSpectrum, enabled: true, name: ends, k: 1, bottom: true, tol: 0.1, at_steps: [45], at_best: true}
filter_ends: {_target_: equidyn.probes.FilterSpectrum, enabled: true, name: filter_ends, k: 1, bottom: true, tol: 0.1, at_steps: [], at_best: true}
