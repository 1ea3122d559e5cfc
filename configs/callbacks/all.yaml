defaults:
  - default
  - _self_

hessian: {bottom: true}
