# @package _global_
defaults:
  - custom
  - _self_
  - override /data: smoke_scale

experiment: smoke_scale

trainer: {val_check_interval: 250}
