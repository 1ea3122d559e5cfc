// Reading one image of the batch (Source), and summing into its gradient (Sink).
//
// An image is packed, a block of channels at a time, unless so few points read it that packing would cost
// more than the reads. Then it is used in place, with 64-bit offsets.
#pragma once

#include "narrow.h"
#include "packed.h"

namespace equidyn::EQUIDYN_ISA {

inline bool used_in_place(const Problem& problem) {
  int64_t reads = problem.points * problem.kernel_taps;
  for (int axis = 0; axis < problem.sampling.dims; ++axis) reads *= problem.sampling.width;
  return 4 * reads < problem.voxels || problem.voxels > INT32_MAX;
}

struct Block {
  int64_t first;  // channel
  int channels, lanes;
  int64_t lanes_before;  // in the blocks that share its buffer
};

// Share `index` of `count` equal shares.
struct Part {
  int index, count;
  int64_t begin(int64_t total) const { return total * index / count; }
  int64_t end(int64_t total) const { return total * (index + 1) / count; }
};

// Voxels left free before each packed plane or slab: room for voxel -1, on a cache line of its own.
constexpr int64_t guard_voxels = 32;

// Room for one lane of a packed plane that up to `threads` threads share.
inline int64_t plane_pitch(const Problem& problem, int threads) {
  return round_up(problem.voxels, 16) + guard_voxels * (threads + 1);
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

// A tile's cotangent for one block, with the channels of each point side by side.
template <class T>
struct Columns {
  alignas(64) T values[tile_points * full_lanes<T>];

  void read(const Block& block, const T* rows, int64_t stride, int64_t step, int count) {
    if (block.lanes == 1) return read_row(values, rows, step, count);
    with_lanes<T>(block.lanes,
                  [&](auto V) { pack<V()>(values, V(), rows, stride, step, block.channels, count); });
    std::fill(values + count * block.lanes, values + round_up(count, 16) * block.lanes, T(0));
  }
};

template <class T>
class Source {
 public:
  // `buffer` is null for an image that is used in place.
  Source(const Problem& problem, int64_t n, T* buffer, int64_t pitch)
      : problem(problem),
        image(static_cast<const T*>(problem.input.data) + n * problem.input.batch),
        buffer(buffer),
        pitch(pitch) {}

  void pack_part(const Block& block, Part part) const {
    const Sampling& s = problem.sampling;
    const Image& input = problem.input;
    T* to = plane(block);
    if (part.index == 0) std::fill(to - block.lanes, to, T(0));

    // The last axes that are evenly spaced in memory form one run.
    int outer = s.dims - 1;
    const int64_t step = input.step[outer];
    int64_t run = s.size[outer];
    while (outer > 0 && (s.size[outer - 1] == 1 || input.step[outer - 1] == run * step))
      run *= s.size[--outer];

    for (int64_t voxel = part.begin(problem.voxels), end = part.end(problem.voxels); voxel < end;) {
      const T* from = channel(block.first) + voxel % run * step;
      int64_t rest = voxel / run;
      for (int axis = outer - 1; axis >= 0; rest /= s.size[axis--])
        from += rest % s.size[axis] * input.step[axis];
      const int64_t count = std::min(run - voxel % run, end - voxel);
      with_lanes<T>(block.lanes, [&](auto V) {
        pack<V()>(to + voxel * V(), V(), from, input.channel, step, block.channels, count);
      });
      voxel += count;
    }
  }

  // Writes `tile.padded()` samples into each of the block's `rows`, and adds the block's share to the tile's
  // products with `columns`. Either may be null.
  void read(Tile<T>& tile, const Block& block, T* rows, int64_t stride, const T* columns) const {
    if (!buffer) return read_in_place(tile, block, rows, stride, columns);
    with_lanes<T>(block.lanes, [&](auto V) {
      if constexpr (V() == 1 || V() == 4) {
        read_narrow<V()>(tile, plane(block), rows, stride, block.channels, columns);
      } else {
        if (rows) gather<V()>(tile, plane(block), rows, stride, block.channels);
        if (columns) multiply<V()>(tile, plane(block), columns);
      }
    });
  }

 private:
  EQUIDYN_LOOP void read_in_place(Tile<T>& tile, const Block& block, T* rows, int64_t stride,
                                  const T* columns) const {
    for (int p = 0; p < tile.padded(); ++p) {
      T sum[full_lanes<T>] = {};
      for (int tap = 0; tap < tile.taps; ++tap) {
        const int64_t offset = offset_of(tile, problem.sampling, problem.input.step, tap, p);
        T product = 0;
        for (int c = 0; c < block.channels; ++c) {
          const T value = offset < 0 ? T(0) : channel(block.first + c)[offset];
          sum[c] += tile.weight[tap][p] * value;
          if (columns) product += columns[p * block.lanes + c] * value;
        }
        if (columns) tile.product[tap][p] += product;
      }
      for (int c = 0; rows && c < block.channels; ++c) rows[c * stride + p] = sum[c];
    }
  }

  T* plane(const Block& block) const {
    return buffer + block.lanes_before * pitch + guard_voxels * block.lanes;
  }
  const T* channel(int64_t c) const { return image + c * problem.input.channel; }

  const Problem& problem;
  const T* image;
  T* buffer;
  int64_t pitch;
};

// One thread's slab of the input's gradient. The thread adds every contribution to its own voxels, in the
// order of the points, so the sums do not depend on how the image is cut into slabs.
template <class T>
class Sink {
 public:
  Sink(const Problem& problem, int64_t n, T* buffer, int64_t pitch, Part part)
      : problem(problem),
        n(n),
        buffer(buffer),
        pitch(pitch),
        part(part),
        begin(part.begin(problem.voxels)),
        length(part.end(problem.voxels) - begin) {
    int64_t slice = 1;
    for (int axis = problem.sampling.dims - 1; axis >= 0; slice *= problem.sampling.size[axis--])
      step[axis] = slice;
    low = int(begin / step[0]), high = int((begin + length - 1) / step[0]);
    for (int p = 0; p < tile_points; ++p) points[p] = p;
  }

  void clear(const Block& block) const {
    if (buffer)
      return void(std::memset(slab(block) - block.lanes, 0, (length + 1) * block.lanes * sizeof(T)));
    for (int c = 0; c < block.channels; ++c) std::memset(channel(block.first + c), 0, length * sizeof(T));
  }

  // A quick test on the coordinates alone. False means that the tile adds nothing here.
  bool may_receive(const Tile<T>& tile) const { return tile.reaches(problem.sampling, low, high); }

  // Finds the points of a located tile that touch the slab, and says whether there are any.
  bool select(const Tile<T>& tile) {
    count = tile.count, voxel = tile.voxel;
    if (!buffer || part.count == 1) return true;
    constexpr int W = full_lanes<int32_t>;
    int kept = 0;
    const int32_t first = int32_t(begin), last = int32_t(begin + length - 1);
    for (int p = 0; p < tile.padded(); p += W) {
      auto all_outside = splat<W>(int32_t(-1));
      for (int tap = 0; tap < tile.taps; ++tap) {
        const auto at = load<W>(tile.voxel[tap] + p);
        const auto outside = ((at - first) | (last - at)) >> 31;
        store(local[tap] + p, (at - first) | outside);
        all_outside &= outside;
      }
      kept += list_lanes(points + kept, p, all_outside);
    }
    while (kept > 0 && points[kept - 1] >= tile.count) --kept;
    count = kept, voxel = local;
    return count > 0;
  }

  void add(const Tile<T>& tile, const Block& block, const Columns<T>& columns) const {
    if (buffer)
      return with_lanes<T>(block.lanes, [&](auto V) {
        with_taps(tile.taps, [&](auto Taps) {
          scatter<decltype(V)::value, Taps()>(tile, voxel, points, count, slab(block), columns.values);
        });
      });
    for (int p = 0; p < tile.count; ++p)
      for (int tap = 0; tap < tile.taps; ++tap) {
        const int64_t at = offset_of(tile, problem.sampling, step, tap, p) - begin;
        if (at < 0 || at >= length) continue;
        for (int c = 0; c < block.channels; ++c)
          channel(block.first + c)[at] += tile.weight[tap][p] * columns.values[p * block.lanes + c];
      }
  }

  void finish(const Block& block) const {
    if (!buffer) return;
    with_lanes<T>(block.lanes, [&](auto V) {
      unpack<V()>(slab(block), channel(block.first), problem.voxels, block.channels, length);
    });
  }

 private:
  T* slab(const Block& block) const {
    return buffer + block.lanes_before * pitch + (begin + guard_voxels * (part.index + 1)) * block.lanes;
  }
  T* channel(int64_t c) const {
    return static_cast<T*>(problem.grad_input) + (n * problem.channels + c) * problem.voxels + begin;
  }

  const Problem& problem;
  int64_t n;
  T* buffer;
  int64_t pitch;
  Part part;
  int64_t begin, length, step[3];
  int low, high;

  alignas(64) int32_t local[most_taps][tile_points];
  const int32_t (*voxel)[tile_points] = nullptr;
  int32_t points[tile_points];
  int count = 0;
};

}  // namespace equidyn::EQUIDYN_ISA
