// The interface of the CUDA kernels. equidyn/ops/_cuda.py cuts a problem into chunks and runs their steps.
#pragma once

#include "../problem.h"

namespace equidyn {

enum class Step : int {
  read,  // the samples, and the gradient by the points
  list,  // one entry (key, weight) for each tap of each point, where the key names the voxel
  sum,   // after a stable sort of the keys: adds each run of equal keys to the input's gradient
};

// A range of images and, within each, a range of points. Its own arrays count from the start of both.
struct Chunk {
  int64_t first_image, images, first_point, points;
  Rows samples, cotangent;  // one row for each (channel, kernel tap)
  void* keys;
  bool wide_keys;  // int64, not int32
  void* weights;
  const int64_t* sorted_from;  // the entry that each sorted key belongs to
};

// Enqueues a step on the stream. Throws if CUDA refuses.
void launch(Step step, const Problem& problem, const Chunk& chunk, int device, uintptr_t stream);

// Runs the same threads on the host, one by one, in an order shuffled by the seed.
void emulate(Step step, const Problem& problem, const Chunk& chunk, uint64_t seed);

}  // namespace equidyn
