# @package _global_
defaults:
  - paper/smoke_translation
