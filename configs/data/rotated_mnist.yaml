# @package _global_
defaults:
  - mnist
  - _self_

data:
  _target_: equidyn.data.rotated_images
  seed: 0 # of the angles; the run's own seed leaves the data as it is
  upright_training: false # true turns only the test images
