# @package _global_
defaults:
  - custom
  - _self_
  - override /data: smoke_translation

experiment: smoke_translation
