name: relaxed_translation
layer:
  _target_: equidyn.models.RelaxedTranslationConv
  banks: 3
  grid: null # cells an axis, each with its own mixture of the banks; null: 8 in 2D, 4 in 3D
