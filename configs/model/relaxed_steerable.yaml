name: relaxed_steerable
layer:
  _target_: equidyn.models.RelaxedSteerableConv
