name: relaxed_translation
layer:
  _target_: equidyn.models.RelaxedTranslationConv
  banks: 3
  grid: 8 # cells an axis, each with its own mixture of the banks
