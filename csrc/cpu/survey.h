// A first look at a sampler's grid: which slices of the image each tile can reach.
//
// A thread then passes over the tiles that miss its slab without reading them. And where the tiles move
// steadily through the image, as under a smooth warp, only a window of it need be held at a time.
#pragma once

#include <limits>

#include "image.h"

namespace equidyn::EQUIDYN_ISA {

template <class T>
class Survey {
 public:
  explicit Survey(const Problem& problem)
      : problem(problem), tiles(ceil_div(problem.points, tile_points)), spans(tiles), windows(tiles) {}

  void measure(Tile<T>& tile, int64_t n, Part part) {
    const SpanFinder<OneLane<T>> span_of(problem.sampling);
    for (int64_t index = part.begin(tiles), end = part.end(tiles); index < end; ++index) {
      tile.start(problem, index);
      tile.read_first_coordinate(problem, n);
      T* row = tile.point[0][0];
      std::fill(row + tile.count, row + tile_points, row[0]);
      spans.data[index] = span_of(extreme<false>(row), extreme<true>(row));
    }
  }

  // Call after measuring every tile. Returns the smallest ring that holds each window.
  int64_t find_windows() {
    int32_t high = 0, low = problem.sampling.size[0] - 1;
    for (int64_t i = 0; i < tiles; ++i) windows.data[i].high = high = std::max(high, spans.data[i].high);
    for (int64_t i = tiles - 1; i >= 0; --i) windows.data[i].low = low = std::min(low, spans.data[i].low);
    int64_t ring = stride;
    for (int64_t i = 0; i < tiles; ++i)
      while (ring < window(i).size()) ring *= 2;
    return ring;
  }

  Span span(int64_t tile) const { return spans.data[tile]; }

  // Earlier tiles reach no voxel above this range, later ones none below, and this one neither.
  Range window(int64_t tile) const {
    const Span held = windows.data[tile];
    return {held.low * slice / stride * stride,
            std::min(round_up((held.high + 1) * slice, stride), problem.voxels)};
  }

  // Slabs that lie where each part's own tiles do.
  Range slab(Part part) const {
    const auto cut = [&](int index) {
      if (index == 0 || index == part.count) return index == 0 ? 0 : problem.voxels;
      const Range around = window(tiles * index / part.count);
      return (around.begin + around.end) / 2 / stride * stride;
    };
    return {cut(part.index), cut(part.index + 1)};
  }

 private:
  static constexpr int64_t stride = 512;  // a window moves by so many voxels at a time

  // Of a tile's row, leaving NaN out.
  template <bool Largest>
  static T extreme(const T* row) {
    constexpr int W = full_lanes<T>;
    constexpr T none = (Largest ? -1 : 1) * std::numeric_limits<T>::infinity();
    const auto better = [](auto x, auto best) { return (Largest ? x > best : x < best) ? x : best; };
    Vector<T> lanes = splat<W>(none);
    for (int p = 0; p < tile_points; p += W) lanes = better(load<W>(row + p), lanes);
    T best = none;
    for (int i = 0; i < W; ++i) best = better(lanes[i], best);
    return best;
  }

  const Problem& problem;
  const int64_t tiles, slice = problem.voxels / problem.sampling.size[0];
  Buffer<Span> spans, windows;
};

}  // namespace equidyn::EQUIDYN_ISA
