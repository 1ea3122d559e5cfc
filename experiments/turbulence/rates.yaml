# Learning rates, without probes or a test, on a seed that the study never uses. Each model's best is inside its list.
config_dir: ../configs
run_dir: runs/turbulence-rates

experiment: turbulence_24
callbacks: none
seed: 100
trainer.limit_test_batches: 0
grids:
  - {model: [cnn, group, relaxed_group], optimizer.lr: [1e-3, 3e-3, 1e-2]}
  - {model: [group, relaxed_group], optimizer.lr: [3e-2, 1e-1]}
