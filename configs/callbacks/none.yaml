defaults:
  - default
  - _self_

# A probe that is enabled again is measured every auto_interval steps.
hessian: {enabled: false, auto: {measurements: null}}
sharpness: {enabled: false, auto: {measurements: null}}
gradient_noise: {enabled: false, auto: {measurements: null}}
equivariance: {enabled: false, auto: {measurements: null}}

tracked: {enabled: false}
update: {enabled: false}
