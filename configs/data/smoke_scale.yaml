# @package _global_
data:
  _target_: equidyn.data.smoke_family
  symmetry: scale
  resolution: 32
  length: 100 # time steps; the study has 310
  rollout: 6
  train_rollout: 1
  source: simulated # or published: the study's own files, from data_dir or the hub
  mirror: null
  frames: ${task.frames}

task:
  name: forecast
  inputs: [vector]
  frames: 2
