config_dir: ../configs
run_dir: runs/study

grids: [smoke.yaml, smoke_quarter.yaml, rotation.yaml, turbulence.yaml]
