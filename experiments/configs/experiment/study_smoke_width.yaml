# The same with 16 channels in every model. At one seed all six start with the same filters.
defaults:
  - study_smoke
  - _self_

model: {match: width, init: steerable}
