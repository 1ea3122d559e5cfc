// The weight's gradient when the filter is wide and the images are small. Partial sums of the whole filter
// would then outweigh everything else, so each thread takes a few input channels at a time instead, as a
// convolution of their own, and sums those over the whole batch.
#pragma once

#include "convolution.h"

namespace equidyn::EQUIDYN_ISA {

// The order of the sums follows from this, so it may not depend on the threads.
inline bool has_wide_filter(const Problem& problem) {
  const int64_t group_in = problem.channels / problem.weight_groups;
  const int64_t group_out = problem.out_channels / problem.weight_groups;
  return problem.grad_weight && group_in >= 64 && group_out >= 128 && problem.points < 32 * group_out;
}

// The weight's gradient alone, for channels that lie within one weight group and one offset group.
inline Problem slice_of(const Problem& problem, Range channels, void* grad_weight) {
  Problem slice = problem;
  slice.channels = channels.size(), slice.out_channels /= problem.weight_groups;
  slice.weight_groups = slice.offset_groups = 1;
  const int64_t output = channels.begin / (problem.channels / problem.weight_groups) * slice.out_channels;
  const int64_t site = channels.begin / (problem.channels / problem.offset_groups) * problem.kernel_taps;
  advance(problem, slice.input, channels.begin * problem.input.channel);
  advance(problem, slice.cotangent, output * problem.cotangent.row);
  for (Rows* rows : {&slice.coordinates, &slice.directions})
    advance(problem, *rows, site * problem.sampling.dims * rows->row);
  for (Rows* rows : {&slice.mask, &slice.mask_directions}) advance(problem, *rows, site * rows->row);
  slice.output = slice.grad_coordinates = slice.grad_mask = {};
  slice.grad_input = slice.grad_bias = nullptr;
  slice.grad_weight = grad_weight, slice.grad_weight_storage = Storage::working;
  return slice;
}

template <class T>
void convolve_wide(const Problem& problem, int most_threads) {
  Problem rest = problem;
  rest.grad_weight = nullptr;
  if (rest.output.data || rest.grad_input || rest.grad_coordinates.data || rest.grad_mask.data ||
      rest.grad_bias)
    Convolution<T>(rest, most_threads).run();

  constexpr int64_t width = 32;
  const int64_t group_in = problem.channels / problem.weight_groups, taps = problem.kernel_taps;
  const int64_t group_out = problem.out_channels / problem.weight_groups;
  std::vector<Range> slices;
  for (int64_t first = 0; first < problem.channels; first = slices.back().end)
    slices.push_back({first, std::min(first + width, end_of_piece(problem, first))});

  const int threads = int(std::min<int64_t>(most_threads, slices.size()));
  parallel(threads, [&](int thread) {
    const Buffer<T> gradient(group_out * width * taps);
    for (size_t i = thread; i < slices.size(); i += threads) {
      const Range channels = slices[i];
      const Problem slice = slice_of(problem, channels, gradient.data);
      Convolution<T>(slice, 1).run();
      const int64_t first = channels.begin / group_in * group_out * group_in + channels.begin % group_in;
      const int64_t length = channels.size() * taps;
      with_elements<T>(problem.grad_weight, problem.grad_weight_storage, [&](auto* to) {
        for (int64_t o = 0; o < group_out; ++o)
          copy_rounded(to + (first + o * group_in) * taps, gradient.data + o * length, length);
      });
    }
  });
}

}  // namespace equidyn::EQUIDYN_ISA
