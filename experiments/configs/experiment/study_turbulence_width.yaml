# The same with 24 channels and dense filters in every model, so that they share filter coordinates.
defaults:
  - study_turbulence
  - _self_

model: {match: width, width: 24, parameters: null, separable: false, init: equivariant}
