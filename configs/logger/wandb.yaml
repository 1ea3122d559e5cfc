name: wandb
project: equidyn
entity: null
group: null
offline: false
