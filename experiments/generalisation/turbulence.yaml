config_dir: ../configs
run_dir: runs/study

experiment: study_turbulence
callbacks: none
scale: laptop
seed: range(3)
augment: false
train_fraction: [1.0, 0.25]
grids:
  - {model: [group, relaxed_group, cnn]}
  - {model: cnn, augment: true}
when:
  scale=laptop: {optimizer.lr: 1e-2}
  # The 4,000 patches overlap, and a quarter of them would still cover every frame.
  scale=laptop train_fraction=0.25: {train_fraction: 0.005}
