defaults:
  - default
  - _self_

hessian: {bottom: true}
trace: {enabled: true}
density: {enabled: true}
batch_spectra: {enabled: true}
gauss_newton: {enabled: true}
stability: {enabled: true}
norms: {enabled: true}
batch_sharpness: {enabled: true}
landscape: {enabled: true}
hessian_noise: {enabled: true}
noise_spectrum: {enabled: true}
rotation: {enabled: true}
lie: {enabled: true}
non_equivariant_loss: {enabled: true}
filter: {enabled: true}
filter_scaled: {enabled: true}
split: {enabled: if_possible} # a plain network has no split unless it starts equivariant
irreps: {enabled: if_possible}
