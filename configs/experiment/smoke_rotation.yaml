# @package _global_
defaults:
  - custom
  - _self_
  - override /data: smoke_rotation

experiment: smoke_rotation
