name: cnn
layer:
  _target_: equidyn.models.PlainConv
