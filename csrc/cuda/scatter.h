// The second half of the scatter: each voxel sums the samples of the cells that contain it, in sorted order.
#pragma once

#include "cells.h"

namespace equidyn {

// Some blocks of W channels, for all samples of the chunk.
template <class T, int W>
struct Round {
  Work work;
  Cells cells;
  int64_t first_channel;
  int taps;
  Entry run;                    // the sorted order is cut into runs of this many places
  const T* weights;             // [tap][place]
  Packet<T, W>* cotangent;      // [block][sample]
  Packet<T, W>* sums_of_a_run;  // [block][run][tap], for the runs that lie within one cell

  EQUIDYN_INLINE int64_t runs() const { return work.samples / run; }

  EQUIDYN_INLINE void add(Packet<T, W>& sum, int64_t block, int tap, Entry place) const {
    const Packet<T, W> packet = cotangent[block * work.samples + cells.sample[place]];
    sum.add(weights[tap * work.samples + place], packet);
  }
};

template <class T, int W>
struct PackCotangent {
  Round<T, W> round;

  EQUIDYN_INLINE void operator()(int64_t index) const {
    const Work& work = round.work;
    const Rows& rows = work.chunk.cotangent;
    const int64_t kernel_taps = work.problem.kernel_taps;
    int64_t rest = index;
    const int64_t point = take(rest, work.chunk.points), kernel_tap = take(rest, kernel_taps);
    const int64_t group = take(rest, work.problem.offset_groups), image = take(rest, work.chunk.images);
    const int64_t first = round.first_channel + rest * W;
    const int64_t from =
        rows.offset(image, (group * work.channels + first) * kernel_taps + kernel_tap, point);
    Packet<T, W> packet = {};
    EQUIDYN_UNROLL
    for (int c = 0; c < W; ++c)
      if (first + c < work.channels) packet.lane[c] = read<T>(rows, from + c * kernel_taps * rows.row);
    round.cotangent[index] = packet;
  }
};

// Spares a voxel's one thread most of the work where a great many samples share a cell.
template <class T, int W>
struct SumRun {
  Round<T, W> round;

  EQUIDYN_INLINE void operator()(int64_t index) const {
    int64_t block = index;
    const int tap = int(take(block, round.taps));
    const Entry first = Entry(take(block, round.runs())) * round.run;
    const Key key = round.cells.keys[first];
    if (key != round.cells.keys[first + round.run - 1] || key == Key(round.cells.count)) return;
    Packet<T, W> sum = {};
    for (Entry place = first; place < first + round.run; ++place) round.add(sum, block, tap, place);
    round.sums_of_a_run[index] = sum;
  }
};

template <class T, int K, int W>
struct SumVoxel {
  Round<T, W> round;

  EQUIDYN_INLINE void operator()(int64_t index) const {
    const Work& work = round.work;
    const Problem& problem = work.problem;
    const Sampling& s = problem.sampling;
    const bool volume = s.dims == 3;
    const int32_t depth = volume ? s.size[0] : 1, height = volume ? s.size[1] : s.size[0],
                  width = volume ? s.size[2] : s.size[1];
    int64_t block = index;
    const int32_t x = int32_t(take(block, width)), y = int32_t(take(block, height)),
                  z = int32_t(take(block, depth));
    const int64_t plane = take(block, work.planes);

    Packet<T, W> sum = {};
    for (int line = 0; line < (volume ? K * K : K); ++line) {
      const int64_t slice = volume ? cell(z, line / K, depth) : 0;
      const int64_t row = slice * (height + K - 1) + cell(y, line % K, height);
      add_line(sum, block, line * K, plane * round.cells.per_plane + row * (width + K - 1), x, width);
    }

    const Chunk& chunk = work.chunk;
    void* const data = chunk.sums ? chunk.sums : problem.grad_input;
    const Storage storage = chunk.sums ? Storage::working : problem.grad_input_storage;
    const int64_t first = round.first_channel + block * W;
    const int64_t earlier = chunk.sums ? 0 : chunk.first_image * problem.channels;
    const int64_t to =
        (earlier + plane * work.channels + first) * problem.voxels + (int64_t(z) * height + y) * width + x;
    EQUIDYN_UNROLL
    for (int c = 0; c < W; ++c) {
      if (first + c >= work.channels) continue;
      const int64_t at = to + c * problem.voxels;
      const T before = chunk.first_point == 0 ? T(0) : read_element<T>(data, storage, at);
      write_element<T>(data, storage, at, before + sum.lane[c]);
    }
  }

  // Along one axis, the cell whose pixel number k is `pixel`.
  EQUIDYN_INLINE int32_t cell(int32_t pixel, int k, int32_t size) const {
    int32_t first = pixel - k;
    if (round.work.problem.sampling.padding == Padding::periodic)
      while (first < 0) first += size;
    return first + K - 1;
  }

  // Adds the K cells of one row that contain pixel x.
  EQUIDYN_INLINE void add_line(Packet<T, W>& sum, int64_t block, int first_tap, int64_t row, int32_t x,
                               int32_t width) const {
    const Cells& cells = round.cells;
    const int64_t samples = round.work.samples;
    Entry bound[K + 1];
    EQUIDYN_UNROLL
    for (int j = 0; j <= K; ++j) bound[j] = cells.start(row + x + j, samples);

    // Usually they are neighbours in the sorted order, and one loop over all keeps a warp's lanes in step.
    if (cell(x, K - 1, width) == x && bound[K] - bound[0] < round.run) {
      for (Entry place = bound[0]; place < bound[K]; ++place) {
        int k = K - 1;
        EQUIDYN_UNROLL
        for (int j = 1; j < K; ++j) k -= place >= bound[j];
        round.add(sum, block, first_tap + k, place);
      }
      return;
    }
    for (int k = K - 1; k >= 0; --k) {
      const int64_t key = row + cell(x, k, width);
      const Entry begin = cells.start(key, samples), end = cells.start(key + 1, samples);
      const Entry first_run = Entry(divided_up(begin, round.run)), end_run = end / round.run;
      Entry place = begin;
      if (first_run < end_run) {
        for (; place < first_run * round.run; ++place) round.add(sum, block, first_tap + k, place);
        const Packet<T, W>* runs = round.sums_of_a_run + block * round.runs() * round.taps + first_tap + k;
        for (int64_t run = first_run; run < end_run; ++run) sum.add(1, Packet<T, W>(runs[run * round.taps]));
        place = end_run * round.run;
      }
      for (; place < end; ++place) round.add(sum, block, first_tap + k, place);
    }
  }
};

}  // namespace equidyn
