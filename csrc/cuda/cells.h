// The first half of the scatter: the samples are sorted by cell, and their weights put in that order.
//
// A sample's taps fill a box of K pixels along each axis. Its cell is that box, named by its last pixel, so
// an axis of n pixels has n + K - 1 cells. A voxel is touched only by the K^D cells that contain it.
#pragma once

#include "sample.h"

namespace equidyn {

using Key = uint64_t;  // numbers (plane, cell); a sample that touches nothing gets the number after the last
using Entry = uint32_t;  // numbers the chunk's samples

struct Cells {
  int64_t per_plane, count;
  const Key* keys;      // sorted
  const Entry* sample;  // at each place of that order
  const Entry* starts;  // the first place of each key, up to `count`; null if that table would be too large

  EQUIDYN_INLINE Entry search(int64_t key, int64_t samples) const {
    Entry low = 0, high = Entry(samples);
    while (low < high) {
      const Entry middle = low + (high - low) / 2;
      if (keys[middle] < Key(key)) low = middle + 1;
      else high = middle;
    }
    return low;
  }

  EQUIDYN_INLINE Entry start(int64_t key, int64_t samples) const {
    return starts ? starts[key] : search(key, samples);
  }
};

// Whether taps beyond the edge are folded back onto pixels that other taps read too.
template <int K>
EQUIDYN_INLINE bool folds(const Sampling& s) {
  return K == 4 && (s.padding == Padding::border || s.padding == Padding::reflection);
}

// The first pixel of the box along one axis, which may lie outside; -K if no pixel is read.
template <int K>
EQUIDYN_INLINE int32_t first_pixel(const int32_t (&pixel)[K], bool folded) {
  int32_t first = -K;
  EQUIDYN_UNROLL
  for (int k = K - 1; k >= 0; --k) {
    if (pixel[k] < 0) continue;
    if (!folded) first = pixel[k] - k;
    else if (first == -K || pixel[k] < first) first = pixel[k];
  }
  return first;
}

template <class T, int D, int K>
struct FindCell {
  Work work;
  int64_t cell_count;
  Key* keys;
  Entry* samples;

  EQUIDYN_INLINE void operator()(int64_t index) const {
    const Sampling& s = work.problem.sampling;
    const Sample<T, D, K> at(work, index);
    int64_t key = at.plane;
    bool touches = true;
    EQUIDYN_UNROLL
    for (int axis = 0; axis < D; ++axis) {
      const int32_t cell = first_pixel(at.pixel[axis], folds<K>(s)) + K - 1;
      key = key * (s.size[axis] + K - 1) + cell, touches = touches && cell >= 0;
    }
    keys[index] = Key(touches ? key : cell_count), samples[index] = Entry(index);
  }
};

struct FindStart {
  Cells cells;
  int64_t samples;
  Entry* starts;

  EQUIDYN_INLINE void operator()(int64_t key) const { starts[key] = cells.search(key, samples); }
};

// Writes [pixel of the box][place in the sorted order].
template <class T, int D, int K>
struct Weigh {
  Work work;
  const Entry* sample;
  T* weights;

  EQUIDYN_INLINE void operator()(int64_t place) const {
    using At = Sample<T, D, K>;
    At at(work, sample[place]);
    if (folds<K>(work.problem.sampling)) {
      EQUIDYN_UNROLL
      for (int axis = 0; axis < D; ++axis) fold(at.pixel[axis], at.stencil.basis[axis]);
    }
    T weight[At::S::taps];
    at.weights(weight);
    EQUIDYN_UNROLL
    for (int tap = 0; tap < At::S::taps; ++tap) weights[tap * work.samples + place] = weight[tap];
  }

  // From one value for each tap to one for each pixel of the box.
  static EQUIDYN_INLINE void fold(const int32_t (&pixel)[K], T (&basis)[K][K]) {
    const int32_t first = first_pixel(pixel, true);
    EQUIDYN_UNROLL
    for (int order = 0; order < K; ++order) {
      T by_pixel[K] = {};
      EQUIDYN_UNROLL
      for (int i = 0; i < K * K; ++i)
        by_pixel[i / K] += pixel[i % K] - first == i / K ? basis[order][i % K] : 0;
      EQUIDYN_UNROLL
      for (int k = 0; k < K; ++k) basis[order][k] = by_pixel[k];
    }
  }
};

}  // namespace equidyn
