// The inner loops over one channel that is not packed with others. The vectors run across points, and the
// plane may be the caller's own tensor, so nothing outside it is touched.
#pragma once

#include "tile.h"

namespace equidyn::EQUIDYN_ISA {

// The two neighbouring elements that begin at each of a vector's worth of voxels, in each of the planes. One
// load fetches both.
template <class T, int Planes, class E, int... I>
EQUIDYN_INLINE void look_up_pairs(Vector<T> (&values)[2 * Planes], const E* const (&planes)[Planes],
                                  const int32_t* voxel, std::integer_sequence<int, I...>) {
  constexpr int W = sizeof...(I);
  if constexpr (sizeof(E) == 4) {
    typedef double Pair __attribute__((aligned(4), may_alias));
    // Two points from every four, since a shuffle is quickest within each four lanes.
    Vector<double, 2> twos[Planes][W / 2];
    EQUIDYN_UNROLL
    for (int i = 0; i < W / 2; ++i) {
      EQUIDYN_UNROLL
      for (int j = 0; j < Planes; ++j)
        twos[j][i] = Vector<double, 2>{*reinterpret_cast<const Pair*>(planes[j] + voxel[2 * i]),
                                       *reinterpret_cast<const Pair*>(planes[j] + voxel[2 * i + 1])};
    }
    EQUIDYN_UNROLL
    for (int j = 0; j < Planes; ++j) {
      const auto low = join_quads<T>([&](int i) { return Vector<T, 4>(twos[j][i / 2]); });
      const auto high = join_quads<T>([&](int i) { return Vector<T, 4>(twos[j][i / 2 + 1]); });
      values[2 * j] = alternate_in_quads<0>(low, high, std::integer_sequence<int, I...>{});
      values[2 * j + 1] = alternate_in_quads<1>(low, high, std::integer_sequence<int, I...>{});
    }
  } else {
    EQUIDYN_UNROLL
    for (int j = 0; j < Planes; ++j) {
      if constexpr (sizeof(E) == 2 && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__) {
        typedef uint32_t Pair __attribute__((aligned(2), may_alias));
        const Vector<uint32_t, W> pairs{*reinterpret_cast<const Pair*>(planes[j] + voxel[I])...};
        values[2 * j] = widen_lanes<W>(__builtin_convertvector(pairs, HalfBits<W>), E{});
        values[2 * j + 1] = widen_lanes<W>(__builtin_convertvector(pairs >> 16, HalfBits<W>), E{});
      } else {
        values[2 * j] = Vector<T>{widen(planes[j][voxel[I]])...};
        values[2 * j + 1] = Vector<T>{widen(planes[j][voxel[I] + 1])...};
      }
    }
  }
}

// Zero at voxel -1.
template <class T, class E, int... I>
EQUIDYN_INLINE Vector<T> look_up(const E* plane, int64_t step, const int32_t* voxel,
                                 std::integer_sequence<int, I...>) {
  constexpr int W = sizeof...(I);
  const auto wanted = load<W>(voxel);
  alignas(64) int32_t safe[W];
  store(safe, wanted & ~(wanted >> 31));
  asm("" : "+m"(safe));  // Loading the indices is quicker than extracting them from the vector.
  Vector<T> values;
  if constexpr (sizeof(E) == 2) values = widen_lanes<W>(HalfBits<W>{plane[safe[I] * step].bits...}, E{});
  else values = Vector<T>{plane[safe[I] * step]...};
  return __builtin_convertvector(wanted, Vector<T>) < 0 ? Vector<T>{} : values;
}

// `gather` and `multiply` of packed.h in one, for voxels that are `step` apart. `row` may be null, and
// `column` is used only if `Multiplies`.
template <int Taps, bool Multiplies, class T, class E>
EQUIDYN_LOOP void read_planar(Tile<T>& tile, const E* plane, int64_t step, T* row, const T* column) {
  constexpr int W = full_lanes<T>;
  constexpr auto lanes = std::make_integer_sequence<int, W>{};
  const int taps = Taps ? Taps : tile.taps;
  const int64_t down = tile.line[1], behind = tile.line[2];
  PointSet unpaired = step == 1 && taps > 1 ? ~tile.interior : first_points(tile_points);
  for (int64_t p = 0, end = tile.padded(); p < end; p += W, unpaired >>= W) {
    Vector<T> sum{};
    const Vector<T> cotangent = Multiplies ? load<W>(column + p) : Vector<T>{};
    const auto use = [&](int tap, Vector<T> value) __attribute__((always_inline)) {
      sum = mul_add(load<W>(tile.weight[tap] + p), value, sum);
      if (Multiplies) store(tile.product[tap] + p, mul_add(cotangent, value, load<W>(tile.product[tap] + p)));
    };
    if (__builtin_expect(unpaired & first_points(W), 0)) {
#pragma GCC unroll 1
      for (int tap = 0; tap < taps; ++tap) use(tap, look_up<T>(plane, step, tile.voxel[tap] + p, lanes));
    } else if constexpr (Taps > 0) {
      EQUIDYN_UNROLL
      for (int tap = 0; tap < Taps; tap += 4) {
        Vector<T> values[4];
        const E* const lines[2] = {plane + tap / 4 * behind, plane + tap / 4 * behind + down};
        look_up_pairs<T>(values, lines, tile.voxel[0] + p, lanes);
        EQUIDYN_UNROLL
        for (int i = 0; i < 4; ++i) use(tap + i, values[i]);
      }
    } else {
      for (int tap = 0; tap < taps; tap += 2) {
        Vector<T> values[2];
        look_up_pairs<T>(values, {plane}, tile.voxel[tap] + p, lanes);
        use(tap, values[0]), use(tap + 1, values[1]);
      }
    }
    if (row) store(row + p, sum);
  }
}

// slab[voxel - range.begin] += weight * column[p], point after point, for the voxels within `range`.
// `enclosed` are the interior points whose taps all are.
template <int Taps, class T>
EQUIDYN_LOOP void scatter_planar(const Tile<T>& tile, PointSet points, PointSet enclosed, T* slab,
                                 Range range, const T* column) {
  const int taps = Taps ? Taps : tile.taps;
  const int64_t line[4] = {0, tile.line[1], tile.line[2], tile.line[3]};
  const auto add_enclosed = [&](int64_t p) __attribute__((always_inline)) {
    const T value = column[p];
    if constexpr (Taps) {
      T* const corner = slab + (tile.voxel[0][p] - range.begin);
      EQUIDYN_UNROLL
      for (int tap = 0; tap < Taps; ++tap) corner[line[tap / 2] + tap % 2] += tile.weight[tap][p] * value;
    } else {
      for (int tap = 0; tap < taps; ++tap)
        slab[tile.voxel[tap][p] - range.begin] += tile.weight[tap][p] * value;
    }
  };
  if (enclosed == first_points(tile_points)) {
    for (int p = 0; p < tile_points; ++p) add_enclosed(p);
    return;
  }
  for (; points; points &= points - 1) {
    const int p = __builtin_ctzll(points);
    if (enclosed >> p & 1) {
      add_enclosed(p);
      continue;
    }
    for (int tap = 0; tap < taps; ++tap)
      if (range.holds(tile.voxel[tap][p]))
        slab[tile.voxel[tap][p] - range.begin] += tile.weight[tap][p] * column[p];
  }
}

}  // namespace equidyn::EQUIDYN_ISA
