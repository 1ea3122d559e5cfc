name: wandb
project: equidyn
entity: null
group: null # by default, the sweep's name
offline: false
figures: true # the report's figures, once the run has finished
checkpoints: true # as versions of the artifact model-<run id>, once the run has finished
timeout: 60 # seconds to wait for the server, at the start and at the end
