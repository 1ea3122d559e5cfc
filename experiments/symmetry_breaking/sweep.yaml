config_dir: ../configs
run_dir: runs/study

experiment: study_smoke_width
callbacks: study_split
scale: laptop
seed: range(5)
data.level: [0, 9]
augment: false
grids:
  - {model: [relaxed_steerable, relaxed_group]}
  - {model: cnn, augment: true, callbacks.augment: false, callbacks.blocks.enabled: false}
  - {model: cnn, callbacks.blocks.enabled: false, callbacks.whole.enabled: false}
  # The whole training set in every step.
  - {model: cnn, data.level: 0, batch_size: 116, callbacks.blocks.enabled: false, callbacks.whole.enabled: false}
when:
  scale=laptop model=cnn,relaxed_group: {optimizer.lr: 1e-2}
  scale=laptop model=relaxed_steerable: {optimizer.lr: 3e-2}
