# The section `early` of ladder_symmetry on whole orbits, and the last filters that it predicts.
defaults:
  - none
  - _self_

seed: ${seed}
augment: false
batch_size: 4
cache_bytes: 3000000000

orbits: {_target_: experiments.ladder.orbits.IrrepsOnOrbits, enabled: true, examples: 8, tol: 0.1, max_matvecs: 25, at_steps: [60]}
irreps: {enabled: true, examples: 4, curvature: false, at_steps: [600]}
