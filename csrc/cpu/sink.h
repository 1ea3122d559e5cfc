// One thread's slab of the gradient by one image. The thread adds every contribution to its own voxels, in
// the order of the points, so the sums do not depend on how the image is cut into slabs.
#pragma once

#include "image.h"
#include "planar.h"

namespace equidyn::EQUIDYN_ISA {

// Where a part's slab begins in a buffer that has `room` channels for all the parts.
template <class T>
T* slab_buffer(T* buffer, int64_t room, int index, int64_t longest_slab) {
  return buffer ? buffer + room * index * (guard_voxels + longest_slab) : nullptr;
}

template <class T>
class Sink {
 public:
  // A planar block is summed in the gradient itself, unless that has to be rounded. Any other needs `buffer`.
  // `ring` is as in Source. With one, taps outside the slab are summed too, and dropped later.
  Sink(const Problem& problem, int64_t n, Range slab, T* buffer, int64_t ring = 0)
      : problem(problem),
        n(n),
        slab(slab),
        buffer(buffer),
        ring(ring),
        held(ring ? ring : round_up(slab.size(), 16)),
        in_place(used_in_place(problem)),
        takes_all(ring || slab.size() == problem.voxels) {
    int64_t slice = 1;
    for (int axis = problem.sampling.dims - 1; axis >= 0; slice *= problem.sampling.size[axis--])
      step[axis] = slice;
    span = {int32_t(slab.begin / step[0]), int32_t((slab.end - 1) / step[0])};
  }

  void clear(const Block& block) const {
    if (!block.planar()) return void(std::fill_n(sums(block) - block.lanes, (held + 1) * block.lanes, T(0)));
    for (int c = 0; c < block.channels; ++c) std::fill_n(planar_sums(block, c), slab.size(), T(0));
  }

  // Quick tests, on the coordinates alone, that may err towards yes.
  bool may_receive(Span tile) const { return tile.low <= span.high && tile.high >= span.low; }
  PointSet may_receive(const Tile<T>& tile) const {
    return takes_all ? first_points(tile.count) : tile.reaching(problem.sampling, span);
  }

  // Takes the next located tile.
  void begin_tile() { selected_packed = selected_planar = false; }

  void add(const Tile<T>& tile, const Block& block, const Columns<T>& columns) {
    if (in_place) return add_in_place(tile, block, columns);
    with_taps(tile.taps, [&](auto Taps) {
      if (block.planar()) {
        if (!std::exchange(selected_planar, true)) select_planar(tile);
        for (int c = 0; c < block.channels; ++c)
          scatter_planar<Taps()>(tile, planar_points, enclosed, planar_sums(block, c), slab,
                                 columns.values + c * tile_points);
      } else {
        if (!takes_all && !std::exchange(selected_packed, true)) select_packed(tile);
        with_lanes<T>(block.lanes, [&](auto V) {
          scatter<V(), decltype(Taps)::value>(tile, takes_all ? tile.voxel : local,
                                              takes_all ? first_points(tile.count) : packed_points,
                                              sums(block), columns.values);
        });
      }
    });
  }

  // Writes out and clears the ring's voxels below `until`, which no later tile touches.
  void retire(const Block& block, int64_t until) {
    until = std::min(until, slab.end);
    // One turn clears the whole ring.
    if (retired < slab.begin) retired = std::max(retired, std::min(until, slab.begin) - ring);
    for (int64_t count; retired < until; retired += count) {
      const int64_t place = retired & (ring - 1);
      const bool own = retired >= slab.begin;
      count = std::min({until - retired, ring - place, own ? unpacked_at_once : slab.begin - retired});
      T* from = sums(block) + place * block.lanes;
      if (own) write_packed(block, from, retired, count);
      std::fill_n(from, count * block.lanes, T(0));
    }
  }

  void finish(const Block& block) {
    if (ring) return retire(block, slab.end);
    if (!block.planar()) return write_packed(block, sums(block), slab.begin, slab.size());
    if (problem.grad_input_storage == Storage::working) return;
    for (int c = 0; c < block.channels; ++c)
      with_gradient(block.first + c, slab.begin,
                    [&](auto* to) { copy_rounded(to, planar_sums(block, c), slab.size()); });
  }

 private:
  static constexpr int64_t unpacked_at_once = 512;  // so that they are cleared while in the cache

  void select_packed(const Tile<T>& tile) {
    constexpr int W = full_lanes<int32_t>;
    const int32_t first = int32_t(slab.begin), last = int32_t(slab.end - 1);
    PointSet missing = 0;
    for (int p = 0; p < tile.padded(); p += W) {
      auto all_outside = splat<W>(int32_t(-1));
      for (int tap = 0; tap < tile.taps; ++tap) {
        const auto at = load<W>(tile.voxel[tap] + p);
        const auto outside = ((at - first) | (last - at)) >> 31;
        store(local[tap] + p, (at - first) | outside);
        all_outside &= outside;
      }
      missing |= negative_lanes(all_outside) << p;
    }
    packed_points = first_points(tile.count) & ~missing;
  }

  // An interior point's taps lie between its first and its last.
  void select_planar(const Tile<T>& tile) {
    constexpr int W = full_lanes<int32_t>;
    const int32_t first = int32_t(slab.begin), last = int32_t(slab.end - 1);
    PointSet missing = 0, crossing = 0;
    for (int p = 0; !takes_all && p < tile.padded(); p += W) {
      const auto low = load<W>(tile.voxel[0] + p), high = load<W>(tile.voxel[tile.taps - 1] + p);
      missing |= negative_lanes((high - first) | (last - low)) << p;
      crossing |= negative_lanes((low - first) | (last - high)) << p;
    }
    planar_points = first_points(tile.count) & ~(tile.interior & missing);
    enclosed = planar_points & tile.interior & ~crossing;
  }

  void add_in_place(const Tile<T>& tile, const Block& block, const Columns<T>& columns) const {
    for (int p = 0; p < tile.count; ++p)
      for (int tap = 0; tap < tile.taps; ++tap) {
        const int64_t voxel = offset_of(tile, problem.sampling, step, tap, p);
        if (!slab.holds(voxel)) continue;
        for (int c = 0; c < block.channels; ++c)
          planar_sums(block, c)[voxel - slab.begin] +=
              tile.weight[tap][p] * columns.values[c * tile_points + p];
      }
  }

  void write_packed(const Block& block, const T* from, int64_t voxel, int64_t count) const {
    with_gradient(block.first, voxel, [&](auto* to) {
      with_lanes<T>(block.lanes,
                    [&](auto V) { unpack<V()>(from, to, problem.voxels, block.channels, count); });
    });
  }

  int64_t offset(int64_t channel, int64_t voxel) const {
    return (n * problem.channels + channel) * problem.voxels + voxel;
  }

  template <class F>
  EQUIDYN_INLINE void with_gradient(int64_t channel, int64_t voxel, F&& f) const {
    with_elements<T>(problem.grad_input, problem.grad_input_storage,
                     [&](auto* data) { f(data + offset(channel, voxel)); });
  }

  T* sums(const Block& block) const {
    return buffer + block.room_before * (guard_voxels + held) + guard_voxels * block.room();
  }

  T* planar_sums(const Block& block, int c) const {
    if (problem.grad_input_storage != Storage::working) return sums(block) + c * held;
    return static_cast<T*>(problem.grad_input) + offset(block.first + c, slab.begin);
  }

  const Problem& problem;
  const int64_t n;
  const Range slab;
  T* const buffer;
  const int64_t ring, held;
  const bool in_place, takes_all;
  int64_t step[3], retired = 0;
  Span span;

  // Of the current tile.
  bool selected_packed = false, selected_planar = false;
  PointSet packed_points = 0, planar_points = 0, enclosed = 0;
  alignas(64) int32_t local[most_taps][tile_points];
};

}  // namespace equidyn::EQUIDYN_ISA
