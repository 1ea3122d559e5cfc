# @package _global_
defaults:
  - paper/smoke_translation
  - _self_

model: {parameters: 500000, alpha: 1.0e-5}
optimizer: {decay: 0.95}
