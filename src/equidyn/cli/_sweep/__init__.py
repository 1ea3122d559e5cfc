"""`equidyn train -m`: from a grid of values to jobs, which run here or under SLURM."""
