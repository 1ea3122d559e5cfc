# The tested weights' equivariance, on 32 examples.
defaults:
  - none
  - _self_

equivariance: {enabled: true, at_steps: [], at_best: true}
lie: {enabled: true, motions: [rotation], at_steps: [], at_best: true}
