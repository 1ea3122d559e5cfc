name: relaxed_group
layer:
  _target_: equidyn.models.RelaxedGroupConv
  banks: 3
