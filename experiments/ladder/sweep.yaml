# The runs that the verdicts on smoke rest on.
config_dir: ../configs
run_dir: runs/ladder

experiment: ladder
model.width: [32, 64, 128]
seed: range(5)
data.level: 0
augment: false
model.alpha: 0.0
optimizer.lr: 3e-3
callbacks: ladder_symmetry
grids:
  - {model: [steerable, relaxed_steerable, group, relaxed_group], callbacks: ladder_curvature}
  - {model: cnn, augment: [false, true], callbacks: ladder_curves}
  - {model: [relaxed_steerable, relaxed_group], data.level: 9, augment: [false, true]}
  - {model: [relaxed_steerable, relaxed_group], data.level: 9, model.alpha: 1.0}
when:
  model.width=32 model=cnn,group: {optimizer.lr: 1e-2}
  model.width=32,64 model=relaxed_steerable: {optimizer.lr: 1e-2}
  model=steerable: {optimizer.lr: 3e-2}
  model.width=64,128: {model.winograd: true, callbacks.cache_bytes: 6000000000}
  model.width=128: {seed: range(3)}
  data.level=0: {trainer.val_check_interval: 60, trainer.num_sanity_val_steps: -1}
  data.level=0 model=steerable,relaxed_steerable: {callbacks.batch_spectra.enabled: true}
  model.width=32 model=cnn,relaxed_steerable augment=false model.alpha=0.0: {callbacks.early.enabled: true}
  # On 48 examples the relaxed network's top eigenvalue has a _stderr of over a fifth.
  model.width=32 seed=3 data.level=0 model=steerable,relaxed_steerable: {callbacks.hessian.examples: 96}
