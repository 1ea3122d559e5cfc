# @package _global_
data:
  _target_: equidyn.data.smoke_ensemble
  level: 0 # 0 is symmetric; up to 9
  keeps: c1 # or c2: the symmetry that is left above level 0
  resolution: 32
  rollout: 6
  train_rollout: 1
  seed: 0 # of the inflows; the run's own seed leaves the data as it is

task:
  name: forecast
  inputs: [vector]
