# @package _global_
batch_size: 8
data: {resolution: 64, rollout: 6, train_rollout: 6}
