config_dir: ../configs
run_dir: runs/study

grids: [smoke.yaml, ../spectra_3d/sweep.yaml] # figure 13 is of the 3D networks
