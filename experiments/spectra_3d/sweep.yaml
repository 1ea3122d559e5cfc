config_dir: ../configs
run_dir: runs/study

experiment: study_turbulence_width
callbacks: study_spectra
scale: laptop
seed: range(3)
model: [group, relaxed_group, cnn]
when:
  scale=laptop: {optimizer.lr: 3e-3}
