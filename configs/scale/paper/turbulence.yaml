# @package _global_
batch_size: 4
loss: l1
data: {resolution: 64, length: 50, patch: null}
task: {periodic: true}
model: {parameters: 128000, depth: 10, norm: batch, activation: relu}
