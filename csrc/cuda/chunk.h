// The interface of the CUDA kernels. equidyn/ops/_cuda.py cuts a problem into chunks, and gives each its
// scratch memory.
#pragma once

#include <cstddef>

#include "../problem.h"

namespace equidyn {

// A range of images and, within each, a range of points. It has fewer than 2^31 samples if it scatters.
struct Chunk {
  int64_t first_image, images, first_point, points;

  // A convolution's samples and their cotangent, with one row for each (channel, kernel tap). They count
  // from the chunk's start, and may be the same memory. The sampler uses the problem's own tensors instead.
  Rows samples, cotangent;

  // If not null, the chunk's images' gradient is summed here, in the working type, and not in the problem's.
  void* sums;
};

// The scratch memory that `launch` needs, in bytes. Throws if CUDA refuses, as `launch` does.
size_t scratch_to_launch(const Problem& problem, const Chunk& chunk, int device);

// Enqueues the chunk's work on the stream. The chunks of one image must come in order.
void launch(const Problem& problem, const Chunk& chunk, uintptr_t scratch, int device, uintptr_t stream);

// The same threads on the host, one by one, in an order shuffled by the seed.
size_t scratch_to_emulate(const Problem& problem, const Chunk& chunk);
void emulate(const Problem& problem, const Chunk& chunk, uintptr_t scratch, uint64_t seed);

}  // namespace equidyn
