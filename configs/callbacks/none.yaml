defaults:
  - default
  - _self_

hessian: {enabled: false}
sharpness: {enabled: false}
gradient_noise: {enabled: false}
equivariance: {enabled: false}
