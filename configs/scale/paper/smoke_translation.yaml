# @package _global_
batch_size: 32
data: {resolution: 64, length: 310, rollout: 20, train_rollout: 6}
task: {frames: 10}
