# Dense curves of curvature, sharpness and noise, on few examples.
defaults:
  - ladder_symmetry
  - _self_

tracked: {enabled: true, examples: 8, audit_factor: 1, audit_share: 0, every_n_steps: 20}
sharpness: {enabled: true, examples: 8, kinds: [worst], warm_start: true, every_n_steps: 20}
gradient_noise: {enabled: true, examples: 16, batch_size: 2, every_n_steps: 20}
random: {_target_: equidyn.probes.Sharpness, enabled: true, examples: 8, kinds: [random], at_steps: [60, 600]}
