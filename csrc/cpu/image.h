// How the channels of one image are held while points read them or add to their gradient.
//
// They are taken a block at a time. A packed block is a copy with its channels side by side. A planar one
// keeps them apart, so it needs no copy.
#pragma once

#include "packed.h"

namespace equidyn::EQUIDYN_ISA {

// So few points read the image that packing would cost more than the reads, or it needs 64-bit offsets. Its
// blocks are then planar, and its taps are found from `Tile::pixel`.
inline bool used_in_place(const Problem& problem) {
  int64_t reads = problem.points * problem.kernel_taps;
  for (int axis = 0; axis < problem.sampling.dims; ++axis) reads *= problem.sampling.width;
  return 4 * reads < problem.voxels || problem.voxels > INT32_MAX;
}

// Makes an `Image` or `Rows` begin so many elements later.
template <class Tensor>
void advance(const Problem& problem, Tensor& tensor, int64_t elements) {
  if (tensor.data)
    tensor.data = static_cast<char*>(tensor.data) + elements * element_bytes(problem, tensor.storage);
}

struct Block {
  int64_t first;  // channel
  int channels;
  int lanes;            // 1 if planar
  int64_t room_before;  // of the blocks that share its buffer

  bool planar() const { return lanes == 1; }
  int room() const { return std::max(lanes, channels); }  // for each voxel of a copy
};

// Share `index` of `count` equal shares.
struct Part {
  int index, count;
  int64_t begin(int64_t total) const { return total * index / count; }
  int64_t end(int64_t total) const { return total * (index + 1) / count; }

  // Shares of voxels begin on cache lines, so the last ones may be short or empty.
  int64_t longest_slab(int64_t voxels) const { return round_up(ceil_div(voxels, count), 16); }
  Range slab(int64_t voxels) const {
    const int64_t length = longest_slab(voxels);
    return {std::min(index * length, voxels), std::min((index + 1) * length, voxels)};
  }
};

// Voxels left free before each copy: room for voxel -1, on a cache line of its own.
constexpr int64_t guard_voxels = 32;

// Room for one channel of `voxels` voxels, whole or cut into a slab for each of up to `threads` threads.
inline int64_t plane_pitch(int64_t voxels, int threads) {
  return round_up(voxels, 16) + (guard_voxels + 16) * threads;
}

// The offset of a tap in an image that is used in place, or -1 where zero is read.
template <class T>
int64_t offset_of(const Tile<T>& tile, const Sampling& s, const int64_t* step, int tap, int p) {
  int64_t offset = 0;
  for (int axis = s.dims - 1; axis >= 0; --axis, tap >>= s.width / 2) {
    const int32_t pixel = tile.pixel[axis][tap & (s.width - 1)][p];
    if (pixel < 0) return -1;
    offset += pixel * step[axis];
  }
  return offset;
}

// A tile's cotangent for one block, laid out like the block: [point][lane], or [channel][point] if planar.
template <class T>
struct Columns {
  alignas(64) T values[tile_points * full_lanes<T>];

  template <class E>
  void read(const Block& block, const E* rows, int64_t stride, int64_t step, int count) {
    if (block.planar()) {
      for (int c = 0; c < block.channels; ++c)
        read_row(values + c * tile_points, rows + c * stride, step, count);
      return;
    }
    with_lanes<T>(block.lanes,
                  [&](auto V) { pack<V()>(values, V(), rows, stride, step, block.channels, count); });
    std::fill(values + count * block.lanes, values + round_up(count, 16) * block.lanes, T(0));
  }
};

}  // namespace equidyn::EQUIDYN_ISA
