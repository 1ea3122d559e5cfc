name: tensorboard
figures: true # the report's figures, once the run has finished
