// The gather: the samples, and the gradient by the points.
#pragma once

#include <type_traits>

#include "sample.h"

namespace equidyn {

constexpr int read_width = 4;

// Copies the chunk's images to [plane][block of channels][voxel]. A scattered read costs the same for one
// channel as for a packet of them.
template <class T>
struct PackInput {
  Work work;
  Packet<T, read_width>* packed;

  EQUIDYN_INLINE void operator()(int64_t index) const {
    const Problem& problem = work.problem;
    const Image& input = problem.input;
    int64_t rest = index, from = 0;
    EQUIDYN_UNROLL
    for (int axis = 2; axis >= 0; --axis) from += take(rest, problem.sampling.size[axis]) * input.step[axis];
    const int64_t first = take(rest, divided_up(work.channels, read_width)) * read_width;
    from += (take(rest, problem.offset_groups) * work.channels + first) * input.channel;
    from += (work.chunk.first_image + rest) * input.batch;
    Packet<T, read_width> packet = {};
    EQUIDYN_UNROLL
    for (int c = 0; c < read_width; ++c)
      if (first + c < work.channels)
        packet.lane[c] = read_element<T>(input.data, input.storage, from + c * input.channel);
    packed[index] = packet;
  }
};

// One sample, for all channels of its plane. With W = 1 it reads the input itself, and otherwise the copy.
template <class T, int D, int K, int W, bool Differentiates>
struct Read {
  using At = Sample<T, D, K>;
  using Offset = std::conditional_t<W == 1, int64_t, int32_t>;
  static constexpr int taps = At::S::taps;

  Work work;
  const Packet<T, W>* packed;

  EQUIDYN_INLINE void operator()(int64_t index) const {
    const Problem& problem = work.problem;
    const Image& input = problem.input;
    const Rows &samples = work.chunk.samples, &cotangents = work.chunk.cotangent;
    const At at(work, index);

    Offset step[D], offset[taps], slice = 1;
    EQUIDYN_UNROLL
    for (int axis = D - 1; axis >= 0; --axis)
      step[axis] = W == 1 ? Offset(input.step[axis]) : slice, slice *= problem.sampling.size[axis];
    T weight[taps], product[taps];
    at.weights(weight);
    EQUIDYN_UNROLL
    for (int tap = 0; tap < taps; ++tap) offset[tap] = at.offset(tap, step), product[tap] = 0;

    const int64_t first = at.group * work.channels, row = first * problem.kernel_taps + at.kernel_tap;
    const int64_t to_step = problem.kernel_taps * samples.row, by_step = problem.kernel_taps * cotangents.row;
    const int64_t from_step = W == 1 ? input.channel : problem.voxels;
    int64_t to = samples.offset(at.image, row, at.point), by = cotangents.offset(at.image, row, at.point);
    int64_t from = W == 1 ? at.n * input.batch + first * input.channel
                          : at.plane * divided_up(work.channels, W) * problem.voxels;

    for (int64_t left = work.channels; left > 0; left -= W) {
      Packet<T, W> sum = {}, cotangent = {};
      if constexpr (Differentiates) {
        EQUIDYN_UNROLL
        for (int c = 0; c < W; ++c)
          if (c < left) cotangent.lane[c] = read<T>(cotangents, by + c * by_step);
      }
      EQUIDYN_UNROLL
      for (int tap = 0; tap < taps; ++tap) {
        Packet<T, W> value = {};
        if (offset[tap] >= 0) {
          if constexpr (W == 1)
            value.lane[0] = read_element<T>(input.data, input.storage, from + offset[tap]);
          else value = packed[from + offset[tap]];
        }
        sum.add(weight[tap], value);
        if constexpr (Differentiates) {
          EQUIDYN_UNROLL
          for (int c = 0; c < W; ++c)
            product[tap] = OneLane<T>::fma(cotangent.lane[c], value.lane[c], product[tap]);
        }
      }
      if (samples.data) {
        EQUIDYN_UNROLL
        for (int c = 0; c < W; ++c)
          if (c < left) write(samples, to + c * to_step, sum.lane[c]);
      }
      from += from_step, to += W * to_step, by += W * by_step;
    }

    if constexpr (Differentiates) {
      T gradient[D + 1];
      at.stencil.gradient(problem.order, problem.mask.data != nullptr, at, product, gradient);
      const Rows &by_coordinates = problem.grad_coordinates, &by_mask = problem.grad_mask;
      if (by_coordinates.data) {
        EQUIDYN_UNROLL
        for (int axis = 0; axis < D; ++axis)
          write(by_coordinates, by_coordinates.offset(at.n, at.site * D + axis, at.p), gradient[axis]);
      }
      if (by_mask.data) write(by_mask, by_mask.offset(at.n, at.site, at.p), gradient[D]);
    }
  }
};

}  // namespace equidyn
