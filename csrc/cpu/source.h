// Reading one image of the batch.
#pragma once

#include "image.h"
#include "narrow.h"
#include "planar.h"

namespace equidyn::EQUIDYN_ISA {

// The last axes of the input that are evenly spaced in memory.
struct Run {
  int first_axis;
  int64_t voxels, step;

  explicit Run(const Problem& problem) : first_axis(problem.sampling.dims - 1) {
    const int* size = problem.sampling.size;
    voxels = size[first_axis], step = problem.input.step[first_axis];
    while (first_axis > 0 &&
           (size[first_axis - 1] == 1 || problem.input.step[first_axis - 1] == voxels * step))
      voxels *= size[--first_axis];
  }
};

template <class T>
class Source {
 public:
  // Without a buffer the blocks must be planar, and the image one run or used in place. With one, a planar
  // block has a single channel. A `ring` other than 0 is a power of two: the copy holds only that many
  // voxels, each at its number modulo `ring`.
  Source(const Problem& problem, int64_t n, T* buffer, int64_t pitch, int64_t ring = 0)
      : problem(problem),
        n(n),
        buffer(buffer),
        pitch(pitch),
        ring(ring),
        run(problem),
        in_place(used_in_place(problem)) {}

  void pack_part(const Block& block, Part part) const {
    if (part.index == 0) clear_guard(block);
    pack_voxels(block, part.slab(problem.voxels));
  }

  // Has the ring hold `window`. Neither of its ends may move back.
  void slide(const Block& block, Range window) {
    if (packed_until == 0) clear_guard(block);
    if (window.end <= packed_until) return;
    pack_voxels(block, {std::max(packed_until, window.begin), window.end});
    packed_until = window.end;
  }

  // Writes `tile.padded()` samples into each of the block's `rows`, and adds the block's share to the tile's
  // products with `columns`. Either may be null.
  void read(Tile<T>& tile, const Block& block, T* rows, int64_t stride, const T* columns) const {
    if (!buffer) {
      with_channels(block, [&](auto* first) {
        if (in_place) return read_in_place(tile, block, first, rows, stride, columns);
        for (int c = 0; c < block.channels; ++c)
          read_channel(tile, first + c * problem.input.channel, run.step, rows ? rows + c * stride : nullptr,
                       columns ? columns + c * tile_points : nullptr);
      });
    } else if (block.planar()) {
      read_channel(tile, plane(block), 1, rows, columns);
    } else {
      with_lanes<T>(block.lanes, [&](auto V) {
        if constexpr (V() == 4) {
          read_narrow(tile, plane(block), rows, stride, block.channels, columns);
        } else {
          if (rows) gather<V()>(tile, plane(block), rows, stride, block.channels);
          if (columns) multiply<V()>(tile, plane(block), columns);
        }
      });
    }
  }

 private:
  void clear_guard(const Block& block) const { std::fill_n(plane(block) - block.lanes, block.lanes, T(0)); }

  void pack_voxels(const Block& block, Range voxels) const {
    const Sampling& s = problem.sampling;
    const Image& input = problem.input;
    for (int64_t voxel = voxels.begin, count; voxel < voxels.end; voxel += count) {
      int64_t offset = voxel % run.voxels * run.step, rest = voxel / run.voxels;
      for (int axis = run.first_axis - 1; axis >= 0; rest /= s.size[axis--])
        offset += rest % s.size[axis] * input.step[axis];
      const int64_t place = voxel & (ring - 1);
      count =
          std::min({run.voxels - voxel % run.voxels, voxels.end - voxel, ring ? ring - place : voxels.end});
      T* to = plane(block) + place * block.lanes;
      with_channels(block, [&](auto* first) {
        if (block.planar()) return read_strided(to, first + offset, run.step, count);
        with_lanes<T>(block.lanes, [&](auto V) {
          pack<V()>(to, V(), first + offset, input.channel, run.step, block.channels, count);
        });
      });
    }
  }

  template <class E>
  static void read_channel(Tile<T>& tile, const E* plane, int64_t step, T* row, const T* column) {
    with_taps(tile.taps, [&](auto Taps) {
      column ? read_planar<Taps(), true>(tile, plane, step, row, column)
             : read_planar<Taps(), false>(tile, plane, step, row, column);
    });
  }

  template <class E>
  EQUIDYN_LOOP void read_in_place(Tile<T>& tile, const Block& block, const E* first, T* rows, int64_t stride,
                                  const T* columns) const {
    for (int p = 0; p < tile.padded(); ++p) {
      T sum[full_lanes<T>] = {};
      for (int tap = 0; tap < tile.taps; ++tap) {
        const int64_t offset = offset_of(tile, problem.sampling, problem.input.step, tap, p);
        T product = 0;
        for (int c = 0; c < block.channels; ++c) {
          const T value = offset < 0 ? T(0) : widen(first[c * problem.input.channel + offset]);
          sum[c] += tile.weight[tap][p] * value;
          if (columns) product += columns[c * tile_points + p] * value;
        }
        if (columns) tile.product[tap][p] += product;
      }
      for (int c = 0; rows && c < block.channels; ++c) rows[c * stride + p] = sum[c];
    }
  }

  // Calls f with the address of the block's first channel in the input.
  template <class F>
  EQUIDYN_INLINE void with_channels(const Block& block, F&& f) const {
    const Image& input = problem.input;
    with_elements<T>(input.data, input.storage,
                     [&](const auto* data) { f(data + n * input.batch + block.first * input.channel); });
  }

  T* plane(const Block& block) const {
    return buffer + block.room_before * pitch + guard_voxels * block.lanes;
  }

  const Problem& problem;
  const int64_t n;
  T* const buffer;
  const int64_t pitch, ring;
  const Run run;
  const bool in_place;
  int64_t packed_until = 0;
};

}  // namespace equidyn::EQUIDYN_ISA
