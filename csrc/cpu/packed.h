// The inner loops over a packed plane: V channels side by side for each voxel, so that a tap is one load.
//
// Voxel -1 exists. It holds zeros in a plane that is read, and takes discarded sums in one that is written.
// `rows` are `channels` <= V rows of points, `stride` apart. Taps is the tile's count of taps, or 0 for any.
#pragma once

#include "tile.h"

namespace equidyn::EQUIDYN_ISA {

// A block's rows of a tensor are more streams than the processor prefetches by itself.
constexpr int look_ahead = 128;

template <int V, class Vec, class E>
EQUIDYN_INLINE void load_transposed(Vec (&block)[V], const E* rows, int64_t stride, int channels) {
#pragma GCC unroll 16
  for (int c = 0; c < V; ++c) {
    if (c < channels && stride > tile_points) __builtin_prefetch(rows + c * stride + look_ahead, 0, 2);
    block[c] = c < channels ? load_wide<V>(rows + c * stride) : Vec{};
  }
  transpose<V>(block);
}

template <int V, class Vec, class E>
EQUIDYN_INLINE void store_transposed(Vec (&block)[V], E* rows, int64_t stride, int channels) {
  transpose<V>(block);
#pragma GCC unroll 16
  for (int c = 0; c < V; ++c)
    if (c < channels) {
      if (stride > tile_points) __builtin_prefetch(rows + c * stride + look_ahead, 1, 2);
      store_rounded(rows + c * stride, block[c]);
    }
}

// plane[i * pitch + c] = rows[c][i], for `count` values of i.
template <int V, class T, class E>
EQUIDYN_LOOP void pack(T* plane, int64_t pitch, const E* rows, int64_t stride, int64_t step, int channels,
                       int64_t count) {
  int64_t i = 0;
  if (step == 1) {
    for (; i + V <= count; i += V) {
      Vector<T, V> block[V];
      load_transposed<V>(block, rows + i, stride, channels);
#pragma GCC unroll 16
      for (int j = 0; j < V; ++j) store(plane + (i + j) * pitch, block[j]);
    }
  } else if (stride == 1 && channels == V) {
    for (; i < count; ++i) store(plane + i * pitch, load_wide<V>(rows + i * step));
  }
  for (plane += i * pitch, rows += i * step; i < count; ++i, plane += pitch, rows += step)
    for (int c = 0; c < V; ++c) plane[c] = c < channels ? widen(rows[c * stride]) : 0;
}

template <int V, class T, class E>
EQUIDYN_LOOP void unpack(const T* plane, E* rows, int64_t stride, int channels, int64_t count) {
  int64_t i = 0;
  for (; i + V <= count; i += V) {
    Vector<T, V> block[V];
#pragma GCC unroll 16
    for (int j = 0; j < V; ++j) block[j] = load<V>(plane + (i + j) * V);
    store_transposed<V>(block, rows + i, stride, channels);
  }
  for (int j = 0; j < count % V; ++j)
    for (int c = 0; c < channels; ++c) assign(rows[c * stride + i + j], plane[(i + j) * V + c]);
}

// rows[c][p] = sum over taps of weight * plane[voxel][c]
template <int V, class T>
EQUIDYN_LOOP void gather(const Tile<T>& tile, const T* plane, T* rows, int64_t stride, int channels) {
  const int taps = tile.taps, end = tile.padded();
  for (int p = 0; p < end; p += V) {
    Vector<T, V> block[V] = {};
#pragma GCC unroll 1
    for (int tap = 0; tap < taps; ++tap) {
#pragma GCC unroll 16
      for (int j = 0; j < V; ++j) {
        const auto value = load<V>(plane + int64_t(tile.voxel[tap][p + j]) * V);
        block[j] = mul_add(splat<V>(tile.weight[tap][p + j]), value, block[j]);
      }
    }
    store_transposed<V>(block, rows + p, stride, channels);
  }
}

// product[tap][p] += sum over channels of plane[voxel][c] * columns[p][c]
template <int V, class T>
EQUIDYN_LOOP void multiply(Tile<T>& tile, const T* plane, const T* columns) {
  const int taps = tile.taps, end = tile.padded();
  for (int p = 0; p < end; p += V)
    for (int tap = 0; tap < taps; ++tap) {
      Vector<T, V> block[V];
#pragma GCC unroll 16
      for (int j = 0; j < V; ++j)
        block[j] = load<V>(plane + int64_t(tile.voxel[tap][p + j]) * V) * load<V>(columns + (p + j) * V);
      store(tile.product[tap] + p, load<V>(tile.product[tap] + p) + row_sums<V>(block));
    }
}

// plane[voxel[tap][p]][c] += weight * columns[p][c], point after point.
template <int V, int Taps, class T>
EQUIDYN_LOOP void scatter(const Tile<T>& tile, const int32_t (*voxel)[tile_points], PointSet points, T* plane,
                          const T* columns) {
  const int taps = Taps ? Taps : tile.taps;
  for (; points; points &= points - 1) {
    const int64_t p = __builtin_ctzll(points);
    const auto value = load<V>(columns + p * V);
    for (int tap = 0; tap < taps; ++tap) {
      T* sum = plane + int64_t(voxel[tap][p]) * V;
      store(sum, mul_add(splat<V>(tile.weight[tap][p]), value, load<V>(sum)));
    }
  }
}

// The narrowest packing that holds `channels`, or else the widest.
template <class T>
int lanes_for(int64_t channels) {
  return channels == 1 ? 1 : std::min(full_lanes<T>, channels <= 4 ? 4 : channels <= 8 ? 8 : 16);
}

// For more than one lane.
template <class T, class F>
EQUIDYN_INLINE void with_lanes(int lanes, F&& f) {
  if constexpr (full_lanes<T> > 4)
    if (lanes == 4) return f(Constant<4>{});
  if constexpr (full_lanes<T> > 8)
    if (lanes == 8) return f(Constant<8>{});
  f(Constant<full_lanes<T>>{});
}

template <class F>
EQUIDYN_INLINE void with_taps(int taps, F&& f) {
  taps == 4 ? f(Constant<4>{}) : taps == 8 ? f(Constant<8>{}) : f(Constant<0>{});
}

}  // namespace equidyn::EQUIDYN_ISA
