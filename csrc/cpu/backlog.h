// Under a scattered grid every tile has a few points for every thread's slab. A thread collects its own into
// full tiles, in their order, so that it computes stencils for those alone.
#pragma once

#include "sink.h"

namespace equidyn::EQUIDYN_ISA {

template <class T>
class Backlog {
 public:
  Backlog(const Problem& problem, const Block& block, Tile<T>& tile, Sink<T>& sink)
      : problem(problem), block(block), tile(tile), sink(sink) {
    tile.count = 0;
  }

  // `from` has its coordinates and directions, and no mask.
  void take(const Tile<T>& from, const Columns<T>& from_columns, PointSet points) {
    while (points) {
      uint8_t list[tile_points];
      const int start = tile.count;
      int end = start;
      for (; points && end < tile_points; points &= points - 1)
        list[end++] = uint8_t(__builtin_ctzll(points));
      const auto copy = [&](T* to, const T* row) {
        for (int p = start; p < end; ++p) to[p] = row[list[p]];
      };
      for (int i = 0; i <= problem.order; ++i)
        for (int axis = 0; axis < problem.sampling.dims; ++axis)
          copy(tile.point[i][axis], from.point[i][axis]);
      if (block.planar()) {
        for (int c = 0; c < block.channels; ++c)
          copy(columns.values + c * tile_points, from_columns.values + c * tile_points);
      } else {
        with_lanes<T>(block.lanes, [&](auto V) {
          for (int p = start; p < end; ++p)
            store(columns.values + p * V(), load<V()>(from_columns.values + list[p] * V()));
        });
      }
      tile.count = end;
      if (end == tile_points) flush();
    }
  }

  // Must precede any later point's contribution.
  void flush() {
    if (tile.count == 0) return;
    tile.locate(problem, used_in_place(problem));
    sink.begin_tile();
    sink.add(tile, block, columns);
    tile.count = 0;
  }

 private:
  const Problem& problem;
  const Block& block;
  Tile<T>& tile;
  Sink<T>& sink;
  Columns<T> columns;
};

}  // namespace equidyn::EQUIDYN_ISA
