# A control: each strict model at the rate of its relaxed one. From width 64 the group pair has one rate anyway.
config_dir: ../configs
run_dir: runs/ladder-same-rate

experiment: ladder
seed: range(5)
callbacks: ladder_curvature
callbacks.tracked.enabled: false
callbacks.sharpness.enabled: false
callbacks.gradient_noise.enabled: false
callbacks.random.enabled: false
callbacks.ends.enabled: false
grids:
  - {model: steerable, model.width: [32, 64, 128], optimizer.lr: 1e-2}
  - {model: group, model.width: 32, optimizer.lr: 3e-3}
when:
  model.width=64,128: {model.winograd: true, callbacks.cache_bytes: 6000000000}
  model.width=128: {seed: range(3), optimizer.lr: 3e-3}
  model.width=32 seed=3 model=steerable: {callbacks.hessian.examples: 96}
