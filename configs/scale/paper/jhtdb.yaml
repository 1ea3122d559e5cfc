# @package _global_
batch_size: 4
loss: l1
data: {patch: null}
model: {parameters: 128000, depth: 10, norm: batch, activation: relu}
# On 4 cubes at once, a Hessian-vector product of the group model takes 135 GiB.
# The probes that follow a run on whole training batches do not fit 80 GB either.
callbacks: {examples: 16, hessian: {batch_size: 1}, tracked: {enabled: false}, update: {enabled: false}}
