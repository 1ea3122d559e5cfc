# @package _global_
data:
  _target_: equidyn.data.fields
  path: null # a .npy, .npz, .pt, HDF5, netCDF, Zarr or MATLAB file; or a folder, a zip or a pattern of several
  key: null # the array in a file that has several; a list joins channels, and * matches a series
  axes: null # one letter an axis, such as txyc; null: as the file names them, or as the shape shows
  channels: null # which channels make up task.inputs, in order
  offset: null # taken off in float64, before the division by scale: one number, or one for each field
  scale: null
  labels: null # to classify: the array or the file with the class indices
  split: time # or simulation; or name, for files or keys that say train, val and test
  val_fraction: 0.15
  test_fraction: 0.15
  rollout: 1
  train_rollout: 1
  patch: null # null: whole frames
  stride: null # between training patches; null: side by side
  task: ${task}

task:
  name: forecast # or super_resolve, or classify
  inputs: [vector] # the fields of one frame, in channel order: vector or scalar
  dimensions: 2
  frames: 1
  factor: 4 # to super-resolve
  classes: null # to classify
  periodic: false
