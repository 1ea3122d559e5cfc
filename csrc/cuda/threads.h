// What each CUDA thread does. Threads share nothing and no two write to one place, so they need no atomics,
// may run in any order, and run on the host just as well. Every offset is 64-bit.
#pragma once

#include "../stencil.h"
#include "chunk.h"

namespace equidyn {

// One point at one site (offset group, kernel tap) of one image.
template <class T, int D, int K>
struct Sample {
  using S = Stencil<OneLane<T>, D, K>;

  const Problem& problem;
  int64_t image, site, point;  // within the chunk
  int64_t n, p;                // within the problem
  S stencil;
  int32_t pixel[D][K];

  static int64_t count(const Problem& problem, const Chunk& chunk) {
    return chunk.images * problem.offset_groups * problem.kernel_taps * chunk.points;
  }

  EQUIDYN_INLINE Sample(const Problem& problem, const Chunk& chunk, int64_t index) : problem(problem) {
    const Sampling& s = problem.sampling;
    const Window& window = problem.window;
    const int64_t sites = problem.offset_groups * problem.kernel_taps;
    point = index % chunk.points, site = index / chunk.points % sites, image = index / chunk.points / sites;
    n = chunk.first_image + image, p = chunk.first_point + point;
    int64_t rest = p;
    EQUIDYN_UNROLL
    for (int axis = D - 1; axis >= 0; --axis) {
      T coordinate = *problem.coordinates.at<T>(n, site * D + axis, p);
      if (K == 2 && !s.normalised) {
        const int64_t origin = tap_origin(window, D, site % problem.kernel_taps, axis);
        coordinate += T(rest % window.output[axis] * window.stride[axis] + origin);
        rest /= window.output[axis];
      }
      const auto at = place<OneLane<T>, K>(coordinate, s.size[axis], s);
      stencil.set_axis(axis, at.fraction, at.slope, T(s.cubic_a));
      EQUIDYN_UNROLL
      for (int k = 0; k < K; ++k) pixel[axis][k] = at.pixel[k];
    }
  }

  // The components of the point and of its directions, as Stencil asks for them.
  EQUIDYN_INLINE T operator()(int i, int axis) const {
    if (axis < D) return *problem.directions.at<T>(n, site * D + axis, p, i - 1);
    return i == 0 ? *problem.mask.at<T>(n, site, p) : *problem.mask_directions.at<T>(n, site, p, i - 1);
  }

  // -1 where zero is read.
  EQUIDYN_INLINE int64_t offset(int tap, const int64_t* step) const {
    int64_t sum = 0;
    int32_t signs = 0;
    EQUIDYN_UNROLL
    for (int axis = 0; axis < D; ++axis) {
      const int32_t i = pixel[axis][S::digit(tap, axis)];
      sum += i * step[axis], signs |= i;
    }
    return signs < 0 ? -1 : sum;
  }

  EQUIDYN_INLINE void weights(T (&weight)[S::taps]) const {
    stencil.weights(problem.order, problem.mask.data != nullptr, *this, weight);
  }
};

template <class T, int D, int K>
struct ReadThread {
  using At = Sample<T, D, K>;
  static constexpr int taps = At::S::taps;

  static int64_t count(const Problem& problem, const Chunk& chunk) { return At::count(problem, chunk); }

  static EQUIDYN_INLINE void run(const Problem& problem, const Chunk& chunk, int64_t index) {
    const At at(problem, chunk, index);
    const bool differentiates = problem.grad_coordinates.data || problem.grad_mask.data;
    T weight[taps], product[taps];
    int64_t offset[taps];
    at.weights(weight);
    EQUIDYN_UNROLL
    for (int tap = 0; tap < taps; ++tap) offset[tap] = at.offset(tap, problem.input.step), product[tap] = 0;

    const int64_t channels = problem.channels / problem.offset_groups,
                  first = at.site / problem.kernel_taps * channels;
    for (int64_t c = first; c < first + channels; ++c) {
      const T* plane =
          static_cast<const T*>(problem.input.data) + at.n * problem.input.batch + c * problem.input.channel;
      const int64_t row = c * problem.kernel_taps + at.site % problem.kernel_taps;
      const T cotangent = differentiates ? *chunk.cotangent.at<T>(at.image, row, at.point) : T(0);
      T sum = 0;
      EQUIDYN_UNROLL
      for (int tap = 0; tap < taps; ++tap) {
        const T value = offset[tap] < 0 ? T(0) : plane[offset[tap]];
        sum = OneLane<T>::fma(weight[tap], value, sum);
        product[tap] = OneLane<T>::fma(cotangent, value, product[tap]);
      }
      if (chunk.samples.data) *chunk.samples.at<T>(at.image, row, at.point) = sum;
    }
    if (!differentiates) return;

    T gradient[D + 1];
    at.stencil.gradient(problem.order, problem.mask.data != nullptr, at, product, gradient);
    if (problem.grad_coordinates.data) {
      EQUIDYN_UNROLL
      for (int axis = 0; axis < D; ++axis)
        *problem.grad_coordinates.at<T>(at.n, at.site * D + axis, at.p) = gradient[axis];
    }
    if (problem.grad_mask.data) *problem.grad_mask.at<T>(at.n, at.site, at.p) = gradient[D];
  }
};

// A key numbers (image of the chunk, offset group, voxel), and is -1 for a tap outside.
template <class T, int D, int K>
struct ListThread {
  using At = Sample<T, D, K>;
  static constexpr int taps = At::S::taps;

  static int64_t count(const Problem& problem, const Chunk& chunk) { return At::count(problem, chunk); }

  static EQUIDYN_INLINE void run(const Problem& problem, const Chunk& chunk, int64_t index) {
    const At at(problem, chunk, index);
    T weight[taps];
    at.weights(weight);
    int64_t step[D], slice = 1;
    EQUIDYN_UNROLL
    for (int axis = D - 1; axis >= 0; --axis) step[axis] = slice, slice *= problem.sampling.size[axis];
    const int64_t plane = (at.image * problem.offset_groups + at.site / problem.kernel_taps) * problem.voxels;
    EQUIDYN_UNROLL
    for (int tap = 0; tap < taps; ++tap) {
      const int64_t voxel = at.offset(tap, step), key = voxel < 0 ? -1 : plane + voxel,
                    entry = index * taps + tap;
      if (chunk.wide_keys) static_cast<int64_t*>(chunk.keys)[entry] = key;
      else static_cast<int32_t*>(chunk.keys)[entry] = int32_t(key);
      static_cast<T*>(chunk.weights)[entry] = weight[tap];
    }
  }
};

// The thread of the first sorted entry of a voxel sums that voxel, for a few channels.
template <class T>
struct SumThread {
  static constexpr int width = 4;

  static EQUIDYN_INLINE int taps(const Sampling& s) {
    return s.width * s.width * (s.dims == 3 ? s.width : 1);
  }
  static EQUIDYN_INLINE int64_t entries(const Problem& problem, const Chunk& chunk) {
    return chunk.images * problem.offset_groups * problem.kernel_taps * chunk.points * taps(problem.sampling);
  }
  static EQUIDYN_INLINE int64_t key_of(const Chunk& chunk, int64_t i) {
    return chunk.wide_keys ? static_cast<const int64_t*>(chunk.keys)[i]
                           : static_cast<const int32_t*>(chunk.keys)[i];
  }

  static int64_t count(const Problem& problem, const Chunk& chunk) {
    return entries(problem, chunk) * ((problem.channels / problem.offset_groups + width - 1) / width);
  }

  static EQUIDYN_INLINE void run(const Problem& problem, const Chunk& chunk, int64_t index) {
    const int64_t end = entries(problem, chunk), start = index % end, key = key_of(chunk, start);
    if (key < 0 || (start > 0 && key_of(chunk, start - 1) == key)) return;
    const int64_t plane = key / problem.voxels, image = plane / problem.offset_groups;
    const int64_t channels = problem.channels / problem.offset_groups, skipped = index / end * width;
    const int64_t first = plane % problem.offset_groups * channels + skipped;

    T sum[width] = {};
    for (int64_t i = start; i < end && key_of(chunk, i) == key; ++i) {
      const int64_t entry = chunk.sorted_from[i], sample = entry / taps(problem.sampling);
      const int64_t point = sample % chunk.points, kernel_tap = sample / chunk.points % problem.kernel_taps;
      const T weight = static_cast<const T*>(chunk.weights)[entry];
      EQUIDYN_UNROLL
      for (int c = 0; c < width; ++c) {
        if (skipped + c >= channels) continue;
        const T cotangent =
            *chunk.cotangent.at<T>(image, (first + c) * problem.kernel_taps + kernel_tap, point);
        sum[c] = OneLane<T>::fma(weight, cotangent, sum[c]);
      }
    }
    T* to = static_cast<T*>(problem.grad_input) +
            ((chunk.first_image + image) * problem.channels + first) * problem.voxels + key % problem.voxels;
    EQUIDYN_UNROLL
    for (int c = 0; c < width; ++c)
      if (skipped + c < channels) to[c * problem.voxels] += sum[c];
  }
};

template <class T, class Runner>
void run_step_in(Step step, const Problem& problem, const Runner& runner) {
  if (step == Step::sum) return runner(SumThread<T>{});
  with_shape(problem.sampling, [&](auto shape) {
    using Is = decltype(shape);
    if (step == Step::read) runner(ReadThread<T, Is::dims, Is::width>{});
    else runner(ListThread<T, Is::dims, Is::width>{});
  });
}

// Calls `runner` with the kind of thread that carries out the step.
template <class Runner>
void run_step(Step step, const Problem& problem, const Runner& runner) {
  problem.is_double ? run_step_in<double>(step, problem, runner) : run_step_in<float>(step, problem, runner);
}

}  // namespace equidyn
