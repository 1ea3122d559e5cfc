# The 3D networks' spectra and sharpness, after a tenth of the training and at the best weights.
defaults:
  - none
  - _self_

examples: 4
batch_size: 4
at_best: true

hessian: {enabled: true, bottom: true, tol: 0.05, gradient_share: false, at_steps: [50]}
filter: {enabled: true, bottom: true, tol: 0.05, at_steps: [50]}
filter_scaled: {enabled: true, k: 1, at_steps: [50]}
sharpness: {enabled: true, directions: 4, paired: true, ascent_steps: 5, at_steps: [50]}
density: {enabled: true, steps: 40, vectors: 2, points: 32, at_steps: []}
