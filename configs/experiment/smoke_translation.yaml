# @package _global_
defaults:
  - custom
  - _self_
  - override /data: smoke_translation

experiment: smoke_translation

trainer: {val_check_interval: 250}
