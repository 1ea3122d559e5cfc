# @package _global_
defaults:
  - paper/jhtdb
  - _self_

data: {resolution: 64, length: 50}
task: {periodic: true}
