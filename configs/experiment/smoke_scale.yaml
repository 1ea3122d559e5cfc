# @package _global_
defaults:
  - custom
  - _self_
  - override /data: smoke_scale

experiment: smoke_scale
