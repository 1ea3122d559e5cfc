// Reading a packed plane of four lanes. So few channels would leave a vector mostly empty, so the vectors run
// across points instead, and one look-up serves both the samples and the products.
#pragma once

#include "tile.h"

namespace equidyn::EQUIDYN_ISA {

// From the four channels at each point's address at(i), to a vector of points for each channel.
template <class T, class At>
EQUIDYN_INLINE void look_up_quads(Vector<T> (&values)[4], const At& at) {
  EQUIDYN_UNROLL
  for (int j = 0; j < 4; ++j) values[j] = join_quads<T>([&](int i) { return load<4>(at(i + j)); });
  transpose<4>(values);
}

// `gather` and `multiply` of packed.h in one. `rows` or `columns` may be null.
template <class T>
EQUIDYN_LOOP void read_narrow(Tile<T>& tile, const T* plane, T* rows, int64_t stride, int channels,
                              const T* columns) {
  constexpr int W = full_lanes<T>;
  for (int p = 0, end = tile.padded(); p < end; p += W) {
    Vector<T> sum[4] = {}, cotangent[4] = {};
    if (columns) look_up_quads<T>(cotangent, [&](int i) { return columns + (p + i) * 4; });
    for (int tap = 0, taps = tile.taps; tap < taps; ++tap) {
      Vector<T> values[4];
      const int32_t* voxel = tile.voxel[tap] + p;
      look_up_quads<T>(values, [&](int i) { return plane + int64_t(voxel[i]) * 4; });
      if (rows) {
        EQUIDYN_UNROLL
        for (int c = 0; c < 4; ++c) sum[c] = mul_add(load<W>(tile.weight[tap] + p), values[c], sum[c]);
      }
      if (columns) {
        auto product = load<W>(tile.product[tap] + p);
        EQUIDYN_UNROLL
        for (int c = 0; c < 4; ++c) product = mul_add(cotangent[c], values[c], product);
        store(tile.product[tap] + p, product);
      }
    }
    EQUIDYN_UNROLL
    for (int c = 0; c < 4; ++c)
      if (rows && c < channels) store(rows + c * stride + p, sum[c]);
  }
}

}  // namespace equidyn::EQUIDYN_ISA
