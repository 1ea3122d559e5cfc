name: deformable
layer:
  _target_: equidyn.models.DeformableConv
