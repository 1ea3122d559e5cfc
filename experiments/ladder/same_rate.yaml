# A control: each strict model at the rate of its relaxed one.
config_dir: ../configs
run_dir: runs/ladder-same-rate

experiment: ladder
model.width: 32
seed: range(5)
callbacks: ladder_curvature
callbacks.tracked.enabled: false
callbacks.sharpness.enabled: false
callbacks.gradient_noise.enabled: false
callbacks.random.enabled: false
callbacks.ends.enabled: false
grids:
  - {model: steerable, optimizer.lr: 1e-2}
  - {model: group, optimizer.lr: 3e-3}
