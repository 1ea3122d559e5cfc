# At the smallest width: the further levels and penalties of figures 3, 4 and 7, and data that keeps C2.
config_dir: ../configs
run_dir: runs/ladder

experiment: ladder
model.width: 32
seed: range(5)
callbacks: ladder_symmetry
grids:
  - {model: [cnn, relaxed_steerable], data.level: 9, data.keeps: c2, callbacks.early.enabled: true}
  - {model: cnn, data.level: 9, callbacks.early.enabled: true}
  - {model: [steerable, group], data.level: 9}
  - {model: [cnn, steerable, relaxed_steerable], data.level: 5}
  - {model: relaxed_steerable, data.level: [0, 5], model.alpha: [1.0, 10.0]}
  - {model: relaxed_steerable, data.level: 9, model.alpha: 10.0}
when:
  model=cnn,group,relaxed_steerable: {optimizer.lr: 1e-2}
  model=steerable: {optimizer.lr: 3e-2}
