# @package _global_
batch_size: 4
loss: l1
data: {patch: null}
model: {parameters: 128000, depth: 10, norm: batch, activation: relu}
callbacks: {examples: 16}
