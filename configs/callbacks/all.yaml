defaults:
  - default
  - _self_

# These are measured at the same steps as the ones below.
hessian: {bottom: true, auto: {measurements: null}}
sharpness: {auto: {measurements: null}}
gradient_noise: {auto: {measurements: null}}
equivariance: {auto: {measurements: null}}

trace: {enabled: true}
density: {enabled: true}
batch_spectra: {enabled: true}
gauss_newton: {enabled: true}
stability: {enabled: true}
tracked_stability: {enabled: true}
tracked_filter: {enabled: true}
norms: {enabled: true}
batch_sharpness: {enabled: true}
landscape: {enabled: true}
hessian_noise: {enabled: true}
noise_spectrum: {enabled: true}
rotation: {enabled: true}
lie: {enabled: true}
attribution: {enabled: true}
non_equivariant_loss: {enabled: true}
filter: {enabled: true}
filter_scaled: {enabled: true}
split: {enabled: if_possible} # a plain network has no split unless it starts equivariant
irreps: {enabled: if_possible}
