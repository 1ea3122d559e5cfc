# The default weight, 1e-3, and the other models are among the generalisation runs.
config_dir: ../configs
run_dir: runs/study

experiment: study_smoke
callbacks: study_equivariance
scale: laptop
seed: range(5)
data.level: [0, 5, 9]
augment: false
grids:
  - {model: relaxed_steerable, model.alpha: [0.0, 1e-5, 1e-1, 10.0]}
  - ../generalisation/smoke.yaml
when:
  scale=laptop: {optimizer.lr: 3e-2}
