// Reading a plane of one or four lanes. So few channels would leave a vector mostly empty, so the vectors run
// across points instead, and one look-up serves both the samples and the products.
#pragma once

#include "tile.h"

namespace equidyn::EQUIDYN_ISA {

template <class T, int... I>
EQUIDYN_INLINE Vector<T> look_up(const T* plane, const int32_t* voxel, std::integer_sequence<int, I...>) {
  return Vector<T>{plane[voxel[I]]...};
}

// Two neighbouring floats at every other listed voxel, each pair fetched by one load.
template <int... I>
EQUIDYN_INLINE Vector<float> look_up_pairs(const float* plane, const int32_t* voxel,
                                           std::integer_sequence<int, I...>) {
  typedef double Pair __attribute__((aligned(4), may_alias));
  return Vector<float>(Vector<double>{*reinterpret_cast<const Pair*>(plane + voxel[2 * I])...});
}

// Four lanes from each of the addresses at(0), at(4), at(8), ..., as many as fill a vector.
template <class T, class At>
EQUIDYN_INLINE Vector<T> join_quads(const At& at) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) {
    __m512 joined = _mm512_maskz_broadcast_f32x4(0xffff, load<4>(at(0)));
    joined = _mm512_mask_broadcast_f32x4(joined, 0x00f0, load<4>(at(4)));
    joined = _mm512_mask_broadcast_f32x4(joined, 0x0f00, load<4>(at(8)));
    return _mm512_mask_broadcast_f32x4(joined, 0xf000, load<4>(at(12)));
  } else {
    return _mm512_mask_broadcast_f64x4(_mm512_maskz_broadcast_f64x4(0xff, load<4>(at(0))), 0xf0,
                                       load<4>(at(4)));
  }
#else
#if defined(__AVX2__)
  if constexpr (sizeof(T) == 4)
    return _mm256_insertf128_ps(_mm256_castps128_ps256(load<4>(at(0))), load<4>(at(4)), 1);
  else
#endif
    return load<4>(at(0));
#endif
}

// From the four channels at each point's address at(i), to a vector of points for each channel.
template <class T, class At>
EQUIDYN_INLINE void look_up_quads(Vector<T> (&values)[4], const At& at) {
  EQUIDYN_UNROLL
  for (int j = 0; j < 4; ++j) values[j] = join_quads<T>([&](int i) { return at(i + j); });
  transpose<4>(values);
}

// Calls use(tap, values) for each tap in turn, with the values of one channel at a vector of points.
template <class T, class Use>
EQUIDYN_INLINE void for_each_tap(const Tile<T>& tile, const T* plane, int p, Use&& use) {
  constexpr int W = full_lanes<T>;
  constexpr auto lanes = std::make_integer_sequence<int, W>{};
  if constexpr (sizeof(T) == 4) {
    if (tile.paired) {
      for (int tap = 0, taps = tile.taps; tap < taps; tap += 2) {
        const auto left = load<W>(tile.voxel[tap] + p), right = load<W>(tile.voxel[tap + 1] + p);
        alignas(64) int32_t first[W];
        store(first, left < 0 ? right - 1 : left);
        asm("" : "+m"(first));  // Loading the indices is quicker than extracting them from the vector.
        const auto even = look_up_pairs(plane, first, std::make_integer_sequence<int, W / 2>{});
        const auto odd = look_up_pairs(plane, first + 1, std::make_integer_sequence<int, W / 2>{});
        use(tap, left < 0 ? Vector<T>{} : interleave<1, false>(even, odd, lanes));
        use(tap + 1, right < 0 ? Vector<T>{} : interleave<1, true>(even, odd, lanes));
      }
      return;
    }
  }
  for (int tap = 0, taps = tile.taps; tap < taps; ++tap) use(tap, look_up(plane, tile.voxel[tap] + p, lanes));
}

// `gather` and `multiply` of packed.h in one. `rows` or `columns` may be null.
template <int V, class T>
EQUIDYN_LOOP void read_narrow(Tile<T>& tile, const T* plane, T* rows, int64_t stride, int channels,
                              const T* columns) {
  constexpr int W = full_lanes<T>;
  for (int p = 0, end = tile.padded(); p < end; p += W) {
    Vector<T> sum[V] = {}, cotangent[V] = {};
    const auto use = [&](int tap, const Vector<T>* values) __attribute__((always_inline)) {
      if (rows) {
        EQUIDYN_UNROLL
        for (int c = 0; c < V; ++c) sum[c] = mul_add(load<W>(tile.weight[tap] + p), values[c], sum[c]);
      }
      if (columns) {
        auto product = load<W>(tile.product[tap] + p);
        EQUIDYN_UNROLL
        for (int c = 0; c < V; ++c) product = mul_add(cotangent[c], values[c], product);
        store(tile.product[tap] + p, product);
      }
    };
    if constexpr (V == 1) {
      if (columns) cotangent[0] = load<W>(columns + p);
      for_each_tap(tile, plane, p, [&](int tap, Vector<T> value) { use(tap, &value); });
    } else {
      if (columns) look_up_quads<T>(cotangent, [&](int i) { return columns + (p + i) * 4; });
      for (int tap = 0, taps = tile.taps; tap < taps; ++tap) {
        Vector<T> values[4];
        const int32_t* voxel = tile.voxel[tap] + p;
        look_up_quads<T>(values, [&](int i) { return plane + int64_t(voxel[i]) * 4; });
        use(tap, values);
      }
    }
    EQUIDYN_UNROLL
    for (int c = 0; c < V; ++c)
      if (rows && c < channels) store(rows + c * stride + p, sum[c]);
  }
}

}  // namespace equidyn::EQUIDYN_ISA
