# @package _global_
data:
  _target_: equidyn.data.turbulence
  resolution: 32
  length: 50 # frames
  anisotropy: 0.0 # below 1: the part of the forcing that goes to the z component alone
  seed: 0 # of the flow; the run's own seed leaves the data as it is
  patch: 16 # null: the whole cube, which allows task.periodic=true
  stride: 4 # between training patches
  val_fraction: 0.15
  test_fraction: 0.15
  frames: ${task.frames}
  factor: ${task.factor}
  periodic: ${task.periodic}

task:
  name: super_resolve
  inputs: [vector]
  dimensions: 3
  frames: 3
  factor: 4
  periodic: false
