# @package _global_
data:
  _target_: equidyn.data.jhtdb_cutouts
  path: null # an HDF5 cutout; or a folder, a zip or a pattern of several
  patch: 16 # null: the whole cutout
  stride: null # between training patches; null: side by side
  val_fraction: 0.15
  test_fraction: 0.15
  task: ${task}

task:
  name: super_resolve
  inputs: [vector]
  dimensions: 3
  frames: 3
  factor: 4
  periodic: false
