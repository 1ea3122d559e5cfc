# The shares of the symmetry split, on the whole training set, which is made of whole orbits at level 0.
# Steps beyond 360 are reached only at scale=paper.
defaults:
  - none
  - _self_

equivariance: {enabled: true, examples: 116, batch_size: 29, at_steps: &course [0, 1, 5, 15, 45, 90, 180, 360, 720, 1200]}
split: {enabled: true, curvature: false, examples: 116, batch_size: 29, at_steps: *course}
# Their metrics start with these sections' names.
whole: {_target_: equidyn.probes.SymmetrySplit, enabled: true, k: 1, tol: 0.1, layers: false, examples: 8, batch_size: 8, at_steps: [0, 45, 360, 1200]}
blocks: {_target_: equidyn.probes.SymmetrySplit, enabled: true, curvature: false, layer_curvature: true, tol: 0.1, max_matvecs: 60, examples: 8, batch_size: 8, at_steps: [45]}
