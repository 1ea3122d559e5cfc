name: group
layer:
  _target_: equidyn.models.GroupConv
