# @package _global_
data:
  _target_: equidyn.data.idx_images
  fallback: mnist # or fashion_mnist, or null: the set to fetch if data_dir itself has no IDX files
  mirror: null
  val_fraction: 0.05

task:
  name: classify
  inputs: [scalar]
  classes: 10
