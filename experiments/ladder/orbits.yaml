# A control: the runs whose early curvature picks an irrep, measured again on whole orbits of the same examples.
config_dir: ../configs
run_dir: runs/ladder-orbits

experiment: ladder
model: [cnn, relaxed_steerable]
model.width: 32
seed: range(3)
optimizer.lr: 1e-2
callbacks: ladder_orbits
grids:
  - {data.level: [0, 9]}
  - {data.level: 9, data.keeps: c2}
