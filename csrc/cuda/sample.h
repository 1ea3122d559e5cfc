// What the threads have in common. A thread is a plain struct, called with its index. Threads share nothing
// and no two write to one place, so they need no atomics, may run in any order, and run on the host just as
// well. Every offset is 64-bit.
#pragma once

#include "../stencil.h"
#include "../storage.h"
#include "chunk.h"

namespace equidyn {

EQUIDYN_INLINE int64_t divided_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Takes the fastest digit off an index.
EQUIDYN_INLINE int64_t take(int64_t& index, int64_t base) {
  const int64_t rest = (index | base) >> 32 ? index / base : int64_t(uint32_t(index) / uint32_t(base));
  const int64_t digit = index - rest * base;
  index = rest;
  return digit;
}

template <class T>
EQUIDYN_INLINE T read(const Rows& rows, int64_t offset) {
  return read_element<T>(rows.data, rows.storage, offset);
}

template <class T>
EQUIDYN_INLINE void write(const Rows& rows, int64_t offset, T value) {
  write_element<T>(rows.data, rows.storage, offset, value);
}

// W channels of one voxel or sample, side by side, so that one load fetches them all.
template <class T, int W>
struct alignas(sizeof(T) * W < 16 ? sizeof(T) * W : 16) Packet {
  T lane[W];

  EQUIDYN_INLINE void add(T weight, const Packet& other) {
    EQUIDYN_UNROLL
    for (int c = 0; c < W; ++c) lane[c] = OneLane<T>::fma(weight, other.lane[c], lane[c]);
  }
};

// A chunk with its problem. A plane is one offset group of one image, and a sample is one point of one
// kernel tap of a plane.
struct Work {
  Problem problem;
  Chunk chunk;
  int64_t channels, planes, samples;  // the first of a plane, the others of the chunk
};

template <class T, int D, int K>
struct Sample {
  using S = Stencil<OneLane<T>, D, K>;

  const Problem& problem;
  int64_t plane, image, group, kernel_tap, point;  // within the chunk
  int64_t n, site, p;                              // within the problem
  S stencil;
  int32_t pixel[D][K];

  EQUIDYN_INLINE Sample(const Work& work, int64_t index) : problem(work.problem) {
    const Sampling& s = problem.sampling;
    const Window& window = problem.window;
    point = take(index, work.chunk.points);
    kernel_tap = K == 2 && !s.normalised ? take(index, problem.kernel_taps) : 0;
    plane = index;
    group = K == 2 && !s.normalised ? take(index, problem.offset_groups) : 0;
    image = index;
    n = work.chunk.first_image + image, p = work.chunk.first_point + point;
    site = group * problem.kernel_taps + kernel_tap;

    T coordinate[D];
    EQUIDYN_UNROLL
    for (int axis = 0; axis < D; ++axis)
      coordinate[axis] = read<T>(problem.coordinates, problem.coordinates.offset(n, site * D + axis, p));
    int64_t later_points = p, later_taps = kernel_tap;
    EQUIDYN_UNROLL
    for (int axis = D - 1; axis >= 0; --axis) {
      if (K == 2 && !s.normalised) {
        const int64_t origin = take(later_taps, window.kernel[axis]) * window.dilation[axis];
        const int64_t moved = take(later_points, window.output[axis]) * window.stride[axis];
        coordinate[axis] += T(moved + origin - window.padding[axis]);
      }
      const auto at = place<OneLane<T>, K>(coordinate[axis], s.size[axis], s);
      stencil.set_axis(axis, at.fraction, at.slope, T(s.cubic_a));
      EQUIDYN_UNROLL
      for (int k = 0; k < K; ++k) pixel[axis][k] = at.pixel[k];
    }
  }

  // The components of the point and of its directions, as Stencil asks for them.
  EQUIDYN_INLINE T operator()(int i, int axis) const {
    if (axis < D) return read<T>(problem.directions, problem.directions.offset(n, site * D + axis, p, i - 1));
    if (i == 0) return read<T>(problem.mask, problem.mask.offset(n, site, p));
    return read<T>(problem.mask_directions, problem.mask_directions.offset(n, site, p, i - 1));
  }

  // -1 where zero is read.
  template <class Offset>
  EQUIDYN_INLINE Offset offset(int tap, const Offset* step) const {
    Offset sum = 0;
    int32_t signs = 0;
    EQUIDYN_UNROLL
    for (int axis = 0; axis < D; ++axis) {
      const int32_t i = pixel[axis][S::digit(tap, axis)];
      sum += (i < 0 ? 0 : i) * step[axis], signs |= i;
    }
    return signs < 0 ? -1 : sum;
  }

  EQUIDYN_INLINE void weights(T (&weight)[S::taps]) const {
    stencil.weights(problem.order, problem.mask.data != nullptr, *this, weight);
  }
};

}  // namespace equidyn
