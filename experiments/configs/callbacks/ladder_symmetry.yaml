# The trained network's equivariance, and the irreps that its filters grow in.
defaults:
  - none
  - _self_

seed: ${seed}
augment: false
batch_size: 4

equivariance: {enabled: true, examples: 32, at_steps: [600]}
lie: {enabled: true, examples: 32, motions: [rotation], at_steps: [600]}
irreps: {enabled: true, examples: 4, curvature: false, at_steps: [0, 5, 10, 20, 40, 60, 100, 150, 200, 300, 400, 600]}
# Its metrics start with `early/`.
early: {_target_: equidyn.probes.IrrepSpectrum, enabled: false, examples: 8, layers: false, tol: 0.1, max_matvecs: 25, at_steps: [60]}
