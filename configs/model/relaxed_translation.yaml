name: relaxed_translation
layer:
  _target_: equidyn.models.RelaxedTranslationConv
  banks: 3
  grid: 16 # cells an axis, each with its own mixture of the banks
