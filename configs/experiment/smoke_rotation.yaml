# @package _global_
defaults:
  - custom
  - _self_
  - override /data: smoke_rotation

experiment: smoke_rotation

trainer: {val_check_interval: 250}
