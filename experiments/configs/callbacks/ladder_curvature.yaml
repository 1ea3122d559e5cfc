# The eigenvalues that verdicts rest on.
defaults:
  - ladder_curves
  - _self_

hessian: {enabled: true, examples: 48, k: 1, tol: 0.1, gradient_share: false, at_steps: [600]}
filter: {enabled: true, examples: 48, k: 1, tol: 0.1, at_steps: [600]}
# The bottom eigenvalue lies next to the bulk, and takes several times the products of the top one.
ends:
  _target_: equidyn.probes.HessianSpectrum
  enabled: true
  name: ends
  examples: 16
  batch_size: 2
  k: 1
  bottom: true
  tol: 0.3
  max_matvecs: 50
  at_steps: [600]
batch_spectra: {examples: 8, tol: 0.1, at_steps: [60, 600]}
