// grid_sample and its derivatives, one block of channels at a time.
#pragma once

#include <vector>

#include "schedule.h"

namespace equidyn::EQUIDYN_ISA {

template <class T>
class Sampler {
 public:
  Sampler(const Problem& problem, int most_threads)
      : problem(problem),
        in_place(used_in_place(problem)),
        lanes(choose_lanes()),
        blocks(ceil_div(problem.channels, lanes)),
        threads(useful_threads(most_threads, work())),
        pitch(plane_pitch(problem, threads)),
        reads(problem.output.data || problem.grad_coordinates.data),
        writes(problem.grad_input),
        passes(reads && writes && !fits_cache(lanes) ? 2 : 1),
        planes_per_slot(in_place                         ? 0
                        : reads && writes && passes == 1 ? 2
                                                         : 1),
        planes(std::min<int64_t>(threads, problem.batch) * planes_per_slot * lanes * pitch) {
    tiles.reserve(threads);
    for (int thread = 0; thread < threads; ++thread) tiles.emplace_back(problem);
  }

  void run() {
    schedule(
        0, problem.batch, blocks * passes, threads,
        [&](const Task& task) {
          if (reads_in(task) && !in_place) source(task).pack_part(block_of(task), task.part);
        },
        [&](const Task& task) { work_on(task); });
  }

 private:
  // A plane that outgrows the cache is read in one pass and its gradient summed in a second, in one buffer.
  bool fits_cache(int width) const { return problem.voxels * width * sizeof(T) <= (1 << 19); }
  bool reads_in(const Task& task) const { return reads && task.stage % passes == 0; }
  bool writes_in(const Task& task) const { return writes && task.stage % passes == passes - 1; }

  // Narrow enough that a large packed plane stays within half the size of the forward pass's own tensors.
  int choose_lanes() const {
    const int64_t own =
        problem.channels * (problem.voxels + problem.points) + problem.sampling.dims * problem.points;
    int width = lanes_for<T>(problem.channels);
    while (!in_place && width > 1 && !fits_cache(width) && 2 * width * problem.voxels > own)
      width = width > 4 ? width / 2 : 1;
    return width;
  }

  double work() const {
    return double(problem.batch) * blocks *
           (4.0 * problem.points + (in_place && !problem.grad_input ? 0 : problem.voxels));
  }

  Block block_of(const Task& task) const {
    const int64_t first = task.stage / passes * lanes;
    const int channels = int(std::min<int64_t>(lanes, problem.channels - first));
    return {first, channels, lanes_for<T>(channels), 0};
  }

  T* plane(const Task& task, int which) const {
    return in_place ? nullptr : planes.data + (task.slot * planes_per_slot + which) * lanes * pitch;
  }
  Source<T> source(const Task& task) const { return {problem, task.image, plane(task, 0), pitch}; }

  void work_on(const Task& task) const {
    const int64_t n = task.image, count = ceil_div(problem.points, tile_points);
    const int64_t own_begin = task.part.begin(count), own_end = task.part.end(count);
    const bool reading = reads_in(task), writing = writes_in(task);
    const Block block = block_of(task);
    const Source<T> from = source(task);
    const Rows& cotangent = problem.cotangent;
    Sink<T> sink(problem, n, plane(task, planes_per_slot - 1), pitch, task.part);
    Tile<T>& tile = *tiles[task.thread];
    Columns<T> columns;

    if (writing) sink.clear(block);
    for (int64_t index = writing ? 0 : own_begin; index < (writing ? count : own_end); ++index) {
      const bool own = index >= own_begin && index < own_end;
      tile.start(problem, index);
      tile.read_coordinates(problem, n, 0);
      if (!own && !sink.may_receive(tile)) continue;
      tile.read_mask_and_directions(problem, n, 0);
      tile.locate(problem, in_place);

      const bool scatters = writing && sink.select(tile);
      const bool differentiates = own && reading && problem.grad_coordinates.data;
      if (scatters || differentiates)
        columns.read(block, cotangent.at<T>(n, block.first, tile.first), cotangent.row, cotangent.point,
                     tile.count);
      if (differentiates) tile.clear_products();
      if (own && reading) read(tile, from, block, n, differentiates ? columns.values : nullptr);
      if (differentiates) {
        tile.differentiate(problem);
        problem.sampling.dims == 2 ? write_gradient<2>(tile, n, block.first > 0)
                                   : write_gradient<3>(tile, n, block.first > 0);
      }
      if (scatters) sink.add(tile, block, columns);
    }
    if (writing) sink.finish(block);
  }

  void read(Tile<T>& tile, const Source<T>& from, const Block& block, int64_t n, const T* columns) const {
    if (!problem.output.data) return from.read(tile, block, nullptr, 0, columns);
    T* to = problem.output.at<T>(n, block.first, tile.first);
    if (tile.count == tile.padded()) return from.read(tile, block, to, problem.output.row, columns);
    alignas(64) T rows[full_lanes<T>][tile_points];
    from.read(tile, block, rows[0], tile_points, columns);
    for (int c = 0; c < block.channels; ++c) write_row(to + c * problem.output.row, rows[c], tile.count);
  }

  // The grid's gradient is contiguous, with x first.
  template <int D>
  void write_gradient(const Tile<T>& tile, int64_t n, bool add) const {
    T* __restrict to = problem.grad_coordinates.at<T>(n, D - 1, tile.first);
    const int count = tile.count;
    for (int axis = 0; axis < D; ++axis) prefetch_next_tile<1>(to + (2 * D - 1 + axis) * tile_points);
    if (add) {
      for (int p = 0; p < count; ++p)
        for (int j = 0; j < D; ++j) to[p * D + j] += tile.gradient[D - 1 - j][p];
    } else {
      for (int p = 0; p < count; ++p)
        for (int j = 0; j < D; ++j) to[p * D + j] = tile.gradient[D - 1 - j][p];
    }
  }

  const Problem& problem;
  const bool in_place;
  const int lanes;
  const int64_t blocks;
  const int threads;
  const int64_t pitch;
  const bool reads, writes;
  const int passes, planes_per_slot;
  Buffer<T> planes;
  std::vector<OwnedTile<T>> tiles;
};

}  // namespace equidyn::EQUIDYN_ISA
