# @package _global_
data:
  _target_: equidyn.data.smoke_plumes
  level: 0 # 0 is symmetric; up to 9
  resolution: 32
  rollout: 6
  train_rollout: 1
  source: simulated # or published: the study's own files, from data_dir or the hub
  mirror: null

task:
  name: forecast
  inputs: [vector]
