config_dir: ../configs
run_dir: runs/study

experiment: study_rotation
callbacks: none
scale: laptop
seed: range(5)
augment: false
grids:
  - {model: [steerable, group, relaxed_group, relaxed_steerable, cnn]}
  - {model: cnn, augment: true}
when:
  scale=laptop model=cnn,steerable,group,relaxed_group: {optimizer.lr: 1e-2}
  scale=laptop model=relaxed_steerable: {optimizer.lr: 3e-2}
