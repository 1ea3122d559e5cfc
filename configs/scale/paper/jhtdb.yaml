# @package _global_
# The study steps on 4 cubes. With 4 in one batch, a Hessian-vector product of the group model takes 135 GiB.
# Batch norm makes the batch size part of the function, so training takes one cube at a time, as the probes do.
batch_size: 1
trainer: {accumulate_grad_batches: 4}
loss: l1
data: {patch: null}
model: {parameters: 128000, depth: 10, norm: batch, activation: relu}
callbacks: {examples: 16, batch_size: null}
