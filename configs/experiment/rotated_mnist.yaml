# @package _global_
defaults:
  - mnist
  - _self_
  - override /data: rotated_mnist

experiment: rotated_mnist
