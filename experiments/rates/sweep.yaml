# Three learning rates for each model and task, without probes or a test, on a seed that the study never uses.
config_dir: ../configs
run_dir: runs/study-rates

optimizer.lr: [3e-3, 1e-2, 3e-2]
seed: 100
callbacks: none
trainer.limit_test_batches: 0
grids:
  - {experiment: [study_smoke, study_rotation], model: [cnn, steerable, relaxed_steerable, group, relaxed_group]}
  - {experiment: study_smoke_width, model: [cnn, steerable, relaxed_steerable, group, relaxed_group, deformable]}
  - {experiment: [study_turbulence, study_turbulence_width], model: [cnn, group, relaxed_group]}
  - {experiment: [study_smoke, study_rotation, study_smoke_width, study_turbulence], model: cnn, augment: true}
  - {experiment: study_smoke_width, model: cnn, batch_size: 116}
