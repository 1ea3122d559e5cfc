"""How symmetry in a network changes its training."""
