# A control: each strict model at the rate of its relaxed one. From width 64 the group pair has one rate anyway.
config_dir: ../configs
run_dir: runs/ladder-same-rate

experiment: ladder
model: steerable
model.width: [32, 64, 128]
seed: range(5)
optimizer.lr: 1e-2
callbacks: ladder_curvature
callbacks.tracked.enabled: false
callbacks.sharpness.enabled: false
callbacks.gradient_noise.enabled: false
callbacks.random.enabled: false
callbacks.ends.enabled: false
when:
  model.width=32: {model: [steerable, group]}
  model=group: {optimizer.lr: 3e-3}
  model.width=64,128: {model.winograd: true, callbacks.cache_bytes: 6000000000}
  model.width=128: {seed: range(3), optimizer.lr: 3e-3}
