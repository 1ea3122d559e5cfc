name: relaxed_scale_group
layer:
  _target_: equidyn.models.RelaxedScaleGroupConv
  banks: 3
  scales: 3
  largest: 2.0 # the scales run from 1 to this
