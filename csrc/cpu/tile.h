// A tile of consecutive points and their stencils, computed a vector of points at a time.
#pragma once

#include <algorithm>

#include "convert.h"
#include "runtime.h"
#include "span.h"

namespace equidyn::EQUIDYN_ISA {

constexpr int tile_points = 64;
constexpr int most_taps = 64;

// One bit for each point of a tile.
using PointSet = uint64_t;

constexpr PointSet first_points(int count) { return ~PointSet(0) >> (tile_points - count); }

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
  bool holds(int64_t i) const { return uint64_t(i - begin) < uint64_t(size()); }
};

// A convolution walks along dozens of rows at once, more than the processor prefetches by itself.
template <int ForWriting, class E>
EQUIDYN_INLINE void prefetch_next_tile(const E* row) {
  for (int p = 0; p < tile_points; p += 64 / sizeof(E))
    __builtin_prefetch(row + tile_points + p, ForWriting, 2);
}

template <class T, class E>
EQUIDYN_INLINE void read_strided(T* __restrict to, const E* __restrict from, int64_t step, int64_t count) {
  if (step == 1) return copy_wide(to, from, count);
  for (int64_t i = 0; i < count; ++i) to[i] = widen(from[i * step]);
}

// Copies `count` strided values into a row of a tile, and zeroes the rest of the row.
template <class T, class E>
EQUIDYN_INLINE void read_row(T* __restrict row, const E* __restrict from, int64_t step, int count) {
  if (step == 1 && count == tile_points)
    return prefetch_next_tile<0>(from), copy_wide(row, from, tile_points);
  read_strided(row, from, step, count);
  for (int p = count; p < tile_points; ++p) row[p] = 0;
}

// Calls f with the address of an element of `rows`, as a pointer to its type.
template <class T, class F>
EQUIDYN_INLINE void with_row(const Rows& rows, int64_t offset, F&& f) {
  with_elements<T>(rows.data, rows.storage, [&](auto* data) { f(data + offset); });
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
  PointSet interior;  // the points whose taps form a box of voxels, with no padding among them
  int64_t line[4];    // from such a point's first tap to its taps 0, 2, 4 and 6, if it is linear

  // Vector loops run to here. Points past `count` are harmless, and their results are dropped.
  int padded() const { return (count + 15) & ~15; }

  void start(const Problem& problem, int64_t index) {
    first = index * tile_points;
    count = int(std::min<int64_t>(tile_points, problem.points - first));
  }

  // This tile's points of one row of a tensor, to or from a row of the tile.
  void read(T* row, const Rows& from, int64_t n, int64_t r, int i = 0) const {
    with_row<T>(from, from.offset(n, r, first, i),
                [&](const auto* at) { read_row(row, at, from.point, count); });
  }

  void write(const Rows& to, int64_t n, int64_t r, const T* row) const {
    with_row<T>(to, to.offset(n, r, first), [&](auto* at) {
      if (count < tile_points) return copy_rounded(at, row, count);
      prefetch_next_tile<1>(at);
      copy_rounded(at, row, tile_points);
    });
  }

  // `site` numbers the pairs (offset group, kernel tap).
  void read_coordinates(const Problem& problem, int64_t n, int64_t site) {
    read_vectors<3>(point[0], problem.coordinates, problem.sampling.dims, n, site, 0);
  }

  void read_first_coordinate(const Problem& problem, int64_t n) {
    read_vectors<1>(point[0], problem.coordinates, problem.sampling.dims, n, 0, 0);
  }

  void read_mask_and_directions(const Problem& problem, int64_t n, int64_t site) {
    const int dims = problem.sampling.dims;
    if (problem.mask.data) read(point[0][dims], problem.mask, n, site);
    for (int i = 0; i < problem.order; ++i) {
      read_vectors<3>(point[i + 1], problem.directions, dims, n, site, i);
      if (problem.mask.data) read(point[i + 1][dims], problem.mask_directions, n, site, i);
    }
  }

  // The points that read one of the slices, and perhaps others.
  PointSet reaching(const Sampling& sampling, Span slices) const {
    const SpanFinder<L> span_of(sampling);
    PointSet missing = 0;
    for (int p = 0, end = padded(); p < end; p += W) {
      const Real x = load<W>(point[0][0] + p);
      const auto span = span_of(x, x);
      missing |= negative_lanes((span.high - slices.low) | (slices.high - span.low)) << p;
    }
    return first_points(count) & ~missing;
  }

  // Fills `voxel` (or `pixel`) and `weight`. Voxels are taken modulo `ring`, a power of two, unless it is 0.
  void locate(const Problem& problem, bool in_place, int64_t ring = 0) {
    const uint32_t wrap = uint32_t(ring - 1);
    with_shape(problem.sampling, [&](auto shape) {
      constexpr int D = shape.dims, K = shape.width;
      if constexpr (K == 2) {
        const bool slopes = problem.order > 0 || problem.grad_coordinates.data || problem.grad_mask.data;
        if (problem.sampling.padding == Padding::zeros && !in_place)
          return slopes ? locate<D, K, true, true>(problem, false, wrap)
                        : locate<D, K, true, false>(problem, false, wrap);
      }
      locate<D, K, false, true>(problem, in_place, wrap);
    });
  }

  void clear_products() { std::memset(product, 0, taps * sizeof(Row)); }

  // Turns `product` into `gradient`.
  void differentiate(const Problem& problem) {
    with_shape(problem.sampling, [&](auto shape) { differentiate<shape.dims, shape.width>(problem); });
  }

 private:
  // Reads no more than the first `Axes` components.
  template <int Axes>
  void read_vectors(Row* to, const Rows& from, int dims, int64_t n, int64_t site, int i) {
    if (from.row == -1 && from.point == dims && count == tile_points)
      return with_row<T>(from, from.offset(n, site * dims + dims - 1, first, i), [&](const auto* at) {
        dims == 2 ? split<2, std::min(Axes, 2)>(to[0], at) : split<3, Axes>(to[0], at);
      });
    for (int axis = 0; axis < std::min(Axes, dims); ++axis) read(to[axis], from, n, site * dims + axis, i);
  }

  // From a contiguous grid's (x, y, z) triples to rows z, y, x.
  template <int D, int Axes, class E>
  EQUIDYN_LOOP static void split(T* __restrict to, const E* __restrict from) {
    if constexpr (sizeof(E) == 2) {
      alignas(64) T wide[D * tile_points];
      copy_wide(wide, from, D * tile_points);
      split<D, Axes>(to, wide);
    } else {
      for (int axis = 0; axis < D; ++axis) prefetch_next_tile<0>(from + (2 * D - 1 + axis) * tile_points);
      for (int p = 0; p < tile_points; p += W)
        split<D>(to + p, from + p * D, std::make_integer_sequence<int, Axes>{});
    }
  }

  template <int D, int... Axis>
  static EQUIDYN_INLINE void split(T* to, const T* from, std::integer_sequence<int, Axis...>) {
    (store(to + Axis * tile_points, every_nth<D, D - 1 - Axis>(from, std::make_integer_sequence<int, W>{})),
     ...);
  }

  struct Components {
    const Row (*point)[4];
    int p;
    EQUIDYN_INLINE Real operator()(int i, int axis) const { return load<W>(point[i][axis] + p); }
  };

  // `Usual` and `Slopes` spare the commonest calls the tests and the arithmetic that they do not need.
  template <int D, int K, bool Usual, bool Slopes>
  EQUIDYN_LOOP void locate(const Problem& problem, bool in_place, uint32_t wrap) {
    using S = Stencil<L, D, K>;
    // Unsigned, because the offsets of pixels outside may overflow before they are replaced by -1.
    using Offset = Vector<uint32_t, W>;
    Sampling s = problem.sampling;
    s.dims = D;
    if (Usual) s.padding = Padding::zeros, in_place = false;
    const bool masked = problem.mask.data;
    const int order = Slopes ? problem.order : 0, end = padded();
    const auto* const point = this->point;
    const uint32_t sizes[3] = {uint32_t(s.size[D - 2]) * s.size[D - 1], uint32_t(s.size[D - 1]), 1};
    const uint32_t* const step = sizes + (3 - D);
    taps = S::taps;
    line[0] = 0, line[1] = sizes[1], line[2] = sizes[0], line[3] = line[1] + line[2];
    Interior<L, K> axes[D];
    for (int axis = 0; axis < D; ++axis) axes[axis] = {s.size[axis], s};
    PointSet inside = 0;
    for (int p = 0; p < end; p += W) {
      Real x[D];
      EQUIDYN_UNROLL
      for (int axis = 0; axis < D; ++axis) x[axis] = axes[axis].position(load<W>(point[0][axis] + p), s);
      auto is_inside = axes[0].holds(x[0]) & axes[1].holds(x[1]);
      if constexpr (D == 3) is_inside &= axes[2].holds(x[2]);
      const PointSet lanes_inside = negative_lanes(is_inside);
      inside |= lanes_inside << p;

      Place<L, K> at[D];
      if (__builtin_expect(lanes_inside == first_points(W) && !in_place, true)) {
        Offset corner{};
        EQUIDYN_UNROLL
        for (int axis = 0; axis < D; ++axis) {
          at[axis] = axes[axis].place(x[axis]);
          corner += Offset(at[axis].pixel[0]) * step[axis];
        }
        EQUIDYN_UNROLL
        for (int tap = 0; tap < S::taps; ++tap) {
          uint32_t offset = 0;
          EQUIDYN_UNROLL
          for (int axis = 0; axis < D; ++axis) offset += S::digit(tap, axis) * step[axis];
          store(voxel[tap] + p, Int((corner + offset) & wrap));
        }
      } else {
        Offset offset[D][K];
        EQUIDYN_UNROLL
        for (int axis = 0; axis < D; ++axis) {
          at[axis] = place<L, K>(load<W>(point[0][axis] + p), s.size[axis], s);
          EQUIDYN_UNROLL
          for (int k = 0; k < K; ++k) {
            offset[axis][k] = Offset(at[axis].pixel[k]) * step[axis];
            if (in_place) store(pixel[axis][k] + p, at[axis].pixel[k]);
          }
        }
        EQUIDYN_UNROLL
        for (int tap = 0; tap < S::taps; ++tap) {
          Offset flat{};
          Int signs{};
          EQUIDYN_UNROLL
          for (int axis = 0; axis < D; ++axis)
            flat += offset[axis][S::digit(tap, axis)], signs |= at[axis].pixel[S::digit(tap, axis)];
          store(voxel[tap] + p, Int(flat & wrap) | signs >> 31);
        }
      }

      S stencil;
      EQUIDYN_UNROLL
      for (int axis = 0; axis < D; ++axis) {
        stencil.set_axis(axis, at[axis].fraction, at[axis].slope, T(s.cubic_a));
        if (Slopes) store(fraction[axis] + p, at[axis].fraction), store(slope[axis] + p, at[axis].slope);
      }
      Real weights[S::taps];
      stencil.weights(order, masked, Components{point, p}, weights);
      EQUIDYN_UNROLL
      for (int tap = 0; tap < S::taps; ++tap) store(weight[tap] + p, weights[tap]);
    }
    interior = inside;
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

  explicit OwnedTile(const Problem& problem) : point(problem.order + 1) {
    tile.data->point = point.data;
    std::memset(point.data, 0, (problem.order + 1) * sizeof(*point.data));
  }
  Tile<T>& operator*() const { return *tile.data; }
};

}  // namespace equidyn::EQUIDYN_ISA
