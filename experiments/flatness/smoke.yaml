config_dir: ../configs
run_dir: runs/study

experiment: study_smoke_width
callbacks: study_curvature
scale: laptop
seed: range(5)
model: [cnn, steerable, relaxed_steerable, group, relaxed_group, deformable]
when:
  scale=laptop model=cnn,group,relaxed_group,deformable: {optimizer.lr: 1e-2}
  scale=laptop model=steerable,relaxed_steerable: {optimizer.lr: 3e-2}
  # It is here for its dynamics alone, and its Hessian products cost the most.
  model=deformable:
    callbacks.batch_spectra.enabled: false
    callbacks.filter_scaled.enabled: false
    callbacks.ends.enabled: false
    callbacks.filter_ends.enabled: false
