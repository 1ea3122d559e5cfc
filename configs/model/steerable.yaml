name: steerable
layer:
  _target_: equidyn.models.SteerableConv
