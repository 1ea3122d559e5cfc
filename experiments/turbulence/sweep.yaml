# The runs that the verdicts on turbulence rest on. Inputs of 4³ cells are too small for the Lie derivative.
config_dir: ../configs
run_dir: runs/turbulence

experiment: turbulence_24
seed: range(5)
callbacks.lie.enabled: false
callbacks.irreps.enabled: false
trainer.val_check_interval: 60
trainer.num_sanity_val_steps: -1
grids:
  - {model: group, optimizer.lr: 3e-2, callbacks: ladder_curvature}
  - {model: relaxed_group, optimizer.lr: 1e-2, callbacks: ladder_curvature}
  - {model: cnn, augment: [false, true], optimizer.lr: 3e-3, callbacks: ladder_curves}
