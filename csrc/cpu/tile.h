// A tile of consecutive points and their stencils, computed a vector of points at a time.
#pragma once

#include <algorithm>

#include "runtime.h"
#include "simd.h"

namespace equidyn::EQUIDYN_ISA {

constexpr int tile_points = 64;
constexpr int most_taps = 64;

// A convolution walks along dozens of rows at once, more than the processor prefetches by itself.
template <int ForWriting, class T>
EQUIDYN_INLINE void prefetch_next_tile(const T* row) {
  for (int p = 0; p < tile_points; p += 64 / sizeof(T))
    __builtin_prefetch(row + tile_points + p, ForWriting, 2);
}

// Copies `count` strided values into a row of a tile, and zeroes the rest of the row.
template <class T>
EQUIDYN_INLINE void read_row(T* __restrict row, const T* __restrict from, int64_t step, int count) {
  constexpr int W = full_lanes<T>;
  if (step == 1 && count == tile_points) {
    prefetch_next_tile<0>(from);
    for (int p = 0; p < tile_points; p += W) store(row + p, load<W>(from + p));
    return;
  }
  for (int p = 0; p < count; ++p) row[p] = from[p * step];
  for (int p = count; p < tile_points; ++p) row[p] = 0;
}

template <class T>
EQUIDYN_INLINE void write_row(T* __restrict to, const T* __restrict row, int count) {
  constexpr int W = full_lanes<T>;
  if (count == tile_points) {
    prefetch_next_tile<1>(to);
    for (int p = 0; p < tile_points; p += W) store(to + p, load<W>(row + p));
  } else {
    for (int p = 0; p < count; ++p) to[p] = row[p];
  }
}

template <class T>
struct alignas(64) Tile {
  using L = FullLanes<T>;
  using Real = typename L::Real;
  using Int = typename L::Int;
  using Row = T[tile_points];
  static constexpr int W = L::count;

  int32_t voxel[most_taps][tile_points];  // -1 where zero is read
  int32_t pixel[3][4][tile_points];       // instead of `voxel`, for an image that is read in place
  Row weight[most_taps];
  Row product[most_taps];  // input times cotangent at each tap, summed over channels
  Row fraction[3], slope[3];
  Row gradient[4];
  Row (*point)[4];  // the point and then each direction: its coordinates, then its mask

  int64_t first;
  int count, taps;
  bool paired;  // taps 2i and 2i + 1 are neighbours in memory, unless one of them is outside

  // Vector loops run to here. Points past `count` are harmless, and their results are dropped.
  int padded() const { return (count + 15) & ~15; }

  void start(const Problem& problem, int64_t index) {
    first = index * tile_points;
    count = int(std::min<int64_t>(tile_points, problem.points - first));
  }

  // `site` numbers the pairs (offset group, kernel tap).
  void read_coordinates(const Problem& problem, int64_t n, int64_t site) {
    read_vectors(point[0], problem.coordinates, problem.sampling.dims, n, site, 0);
  }

  void read_mask_and_directions(const Problem& problem, int64_t n, int64_t site) {
    const int dims = problem.sampling.dims;
    const Rows &mask = problem.mask, &along = problem.mask_directions;
    if (mask.data) read_row(point[0][dims], mask.at<T>(n, site, first), mask.point, count);
    for (int i = 0; i < problem.order; ++i) {
      read_vectors(point[i + 1], problem.directions, dims, n, site, i);
      if (mask.data) read_row(point[i + 1][dims], along.at<T>(n, site, first, i), along.point, count);
    }
  }

  // Whether any point reads a pixel in [low, high] along the first axis.
  bool reaches(const Sampling& sampling, int low, int high) const {
    Int hit{};
    with_shape(sampling, [&](auto shape) {
      constexpr int K = shape.width;
      const Sampling s = sampling;
      for (int p = 0; p < padded(); p += W) {
        const auto at = place<L, K>(load<W>(point[0][0] + p), s.size[0], s);
        for (int k = 0; k < K; ++k) hit |= ~((at.pixel[k] - low) | (high - at.pixel[k]));
      }
    });
    int32_t any = 0;
    for (int i = 0; i < W; ++i) any |= hit[i];
    return any < 0;
  }

  // Fills `voxel` (or `pixel`) and `weight`.
  void locate(const Problem& problem, bool in_place) {
    with_shape(problem.sampling, [&](auto shape) {
      constexpr int D = shape.dims, K = shape.width;
      if constexpr (K == 2) {
        const bool slopes = problem.order > 0 || problem.grad_coordinates.data || problem.grad_mask.data;
        if (problem.sampling.padding == Padding::zeros && !in_place)
          return slopes ? locate<D, K, true, true>(problem, false)
                        : locate<D, K, true, false>(problem, false);
      }
      locate<D, K, false, true>(problem, in_place);
    });
  }

  void clear_products() { std::memset(product, 0, taps * sizeof(Row)); }

  // Turns `product` into `gradient`.
  void differentiate(const Problem& problem) {
    with_shape(problem.sampling, [&](auto shape) { differentiate<shape.dims, shape.width>(problem); });
  }

 private:
  void read_vectors(Row* to, const Rows& from, int dims, int64_t n, int64_t site, int i) {
    const T* source = from.at<T>(n, site * dims, first, i);
    if (from.row == -1 && from.point == dims && count == tile_points)
      return dims == 2 ? split<2>(to[0], source - 1) : split<3>(to[0], source - 2);
    for (int axis = 0; axis < dims; ++axis) read_row(to[axis], source + axis * from.row, from.point, count);
  }

  // From a contiguous grid's (x, y, z) triples to rows z, y, x.
  template <int D>
  static void split(T* __restrict to, const T* __restrict from) {
    for (int axis = 0; axis < D; ++axis) prefetch_next_tile<0>(from + (2 * D - 1 + axis) * tile_points);
    for (int p = 0; p < tile_points; ++p)
      for (int axis = 0; axis < D; ++axis) to[axis * tile_points + p] = from[p * D + D - 1 - axis];
  }

  struct Components {
    const Row (*point)[4];
    int p;
    EQUIDYN_INLINE Real operator()(int i, int axis) const { return load<W>(point[i][axis] + p); }
  };

  // `Usual` and `Slopes` spare the commonest calls the tests and the arithmetic that they do not need.
  template <int D, int K, bool Usual, bool Slopes>
  EQUIDYN_LOOP void locate(const Problem& problem, bool in_place) {
    using S = Stencil<L, D, K>;
    Sampling s = problem.sampling;
    s.dims = D;
    if (Usual) s.padding = Padding::zeros, in_place = false;
    const bool masked = problem.mask.data;
    const int order = Slopes ? problem.order : 0, end = padded();
    const auto* const point = this->point;
    taps = S::taps;
    paired = K == 2 ? s.padding != Padding::periodic : K == 4 && s.padding == Padding::zeros;
    for (int p = 0; p < end; p += W) {
      S stencil;
      Place<L, K> at[D];
      EQUIDYN_UNROLL
      for (int axis = 0; axis < D; ++axis) {
        at[axis] = place<L, K>(load<W>(point[0][axis] + p), s.size[axis], s);
        stencil.set_axis(axis, at[axis].fraction, at[axis].slope, T(s.cubic_a));
        if (Slopes) store(fraction[axis] + p, at[axis].fraction), store(slope[axis] + p, at[axis].slope);
      }
      if (in_place) {
        for (int axis = 0; axis < D; ++axis)
          for (int k = 0; k < K; ++k) store(pixel[axis][k] + p, at[axis].pixel[k]);
      } else {
        // Unsigned, because the offsets of pixels outside may overflow before they are replaced by -1.
        using Offset = Vector<uint32_t, W>;
        Offset offset[D][K];
        uint32_t step = 1;
        EQUIDYN_UNROLL
        for (int axis = D - 1; axis >= 0; --axis) {
          EQUIDYN_UNROLL
          for (int k = 0; k < K; ++k) offset[axis][k] = Offset(at[axis].pixel[k]) * step;
          step *= s.size[axis];
        }
        EQUIDYN_UNROLL
        for (int tap = 0; tap < S::taps; ++tap) {
          Offset flat{};
          Int signs{};
          EQUIDYN_UNROLL
          for (int axis = 0; axis < D; ++axis)
            flat += offset[axis][S::digit(tap, axis)], signs |= at[axis].pixel[S::digit(tap, axis)];
          store(voxel[tap] + p, Int(flat) | signs >> 31);
        }
      }
      Real weights[S::taps];
      stencil.weights(order, masked, Components{point, p}, weights);
      EQUIDYN_UNROLL
      for (int tap = 0; tap < S::taps; ++tap) store(weight[tap] + p, weights[tap]);
    }
  }

  template <int D, int K>
  EQUIDYN_LOOP void differentiate(const Problem& problem) {
    using S = Stencil<L, D, K>;
    const bool masked = problem.mask.data;
    const int order = problem.order, end = padded();
    const T cubic_a = T(problem.sampling.cubic_a);
    for (int p = 0; p < end; p += W) {
      S stencil;
      EQUIDYN_UNROLL
      for (int axis = 0; axis < D; ++axis)
        stencil.set_axis(axis, load<W>(fraction[axis] + p), load<W>(slope[axis] + p), cubic_a);
      Real products[S::taps], result[D + 1];
      EQUIDYN_UNROLL
      for (int tap = 0; tap < S::taps; ++tap) products[tap] = load<W>(product[tap] + p);
      stencil.gradient(order, masked, Components{point, p}, products, result);
      EQUIDYN_UNROLL
      for (int axis = 0; axis <= D; ++axis) store(gradient[axis] + p, result[axis]);
    }
  }
};

// One thread's tile, with room for the problem's directions.
template <class T>
struct OwnedTile {
  Buffer<Tile<T>> tile{1};
  Buffer<T[4][tile_points]> point;

  explicit OwnedTile(const Problem& problem) : point(problem.order + 1) { tile.data->point = point.data; }
  Tile<T>& operator*() const { return *tile.data; }
};

}  // namespace equidyn::EQUIDYN_ISA
