# Learning rates, without probes or a test, on a seed that the study never uses. Each model's best is inside its list.
config_dir: ../configs
run_dir: runs/ladder-rates

experiment: ladder
callbacks: none
seed: 100
trainer.limit_test_batches: 0
grids:
  - {model.width: 32, model: [cnn, steerable, relaxed_steerable, group, relaxed_group], optimizer.lr: [3e-3, 1e-2, 3e-2]}
  - {model.width: 32, model: steerable, optimizer.lr: [1e-1, 3e-1]}
  - {model.width: 32, model: relaxed_group, optimizer.lr: 1e-3}
  - {model.width: [64, 128], model: [cnn, group, relaxed_group], optimizer.lr: [1e-3, 3e-3, 1e-2]}
  - {model.width: [64, 128], model: steerable, optimizer.lr: [1e-2, 3e-2, 1e-1]}
  - {model.width: 64, model: relaxed_steerable, optimizer.lr: [3e-3, 1e-2, 3e-2]}
  - {model.width: 128, model: relaxed_steerable, optimizer.lr: [1e-3, 3e-3, 1e-2]}
when:
  model.width=64,128: {model.winograd: true}
