# The runs that measure flatness also track it.
config_dir: ../configs
run_dir: runs/study

grids: [../flatness/smoke.yaml]
