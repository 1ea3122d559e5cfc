# Smoke plumes, at the parameter count of a plain CNN of 16 channels. An epoch has 15 steps.
data: {resolution: 24}
model: {width: 16}
early_stopping: {patience: 10} # never reached here, but the best weights are the ones tested
trainer: {max_steps: 360, val_check_interval: 45, log_every_n_steps: 15}
