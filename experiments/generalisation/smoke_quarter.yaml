config_dir: ../configs
run_dir: runs/study

experiment: study_smoke
callbacks: study_equivariance
scale: laptop
seed: range(5)
data.level: [0, 5, 9]
train_fraction: 0.25
augment: false
grids:
  - {model: [cnn, steerable, relaxed_steerable, group, relaxed_group]}
  - {model: cnn, augment: true, callbacks.augment: false}
when:
  scale=laptop model=cnn,steerable,relaxed_group: {optimizer.lr: 1e-2}
  scale=laptop model=group: {optimizer.lr: 3e-3}
  scale=laptop model=relaxed_steerable: {optimizer.lr: 3e-2}
