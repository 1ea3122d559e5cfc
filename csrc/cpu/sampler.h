// grid_sample and its derivatives, one block of channels at a time.
#pragma once

#include <vector>

#include "backlog.h"
#include "schedule.h"
#include "source.h"
#include "survey.h"

namespace equidyn::EQUIDYN_ISA {

template <class T>
class Sampler {
 public:
  Sampler(const Problem& problem, int most_threads)
      : problem(problem),
        reads(problem.output.data || problem.grad_coordinates.data),
        writes(problem.grad_input),
        in_place(used_in_place(problem)),
        lanes(choose_lanes(problem)),
        copies_source(reads && !in_place && (lanes > 1 || Run(problem).voxels < problem.voxels)),
        copies_sink(writes && (lanes > 1 || problem.grad_input_storage != Storage::working)),
        room(lanes > 1 || copies_source ? lanes : int(std::min<int64_t>(problem.channels, full_lanes<T>))),
        blocks(ceil_div(problem.channels, room)),
        rounds(copies_sink && lanes == 1 && is_large(problem, room, 2) ? 3 : 1),
        threads(useful_threads(most_threads, work())),
        slots(int(std::min<int64_t>(threads, problem.batch))),
        unrounded(blocks > 1 && problem.grad_coordinates.storage != Storage::working
                      ? slots * problem.points * problem.sampling.dims
                      : 0) {
    for (int i = 0; i < (writes ? 2 : 1) * threads; ++i) tiles.emplace_back(problem);
  }

  // The order of the sum over channels follows from this, so it may depend on no count of threads or images.
  static int choose_lanes(const Problem& problem) {
    int width = used_in_place(problem) ? 1 : lanes_for<T>(problem.channels);
    while (width > 1 && is_large(problem, width, 1)) width = width > 4 ? width / 2 : 1;
    return width;
  }

  void run() {
    const bool may_slide = lanes > 1 && !fits_cache(problem, lanes);
    for (int64_t images; first_image < problem.batch; first_image += images) {
      const int64_t left = problem.batch - first_image;
      images = left < threads ? left : may_slide ? threads : left - left % threads;
      const int parts = int(std::max<int64_t>(1, threads / images));
      surveyed = may_slide || (writes && parts > 1 && !in_place);
      ring = surveyed ? survey(images, parts) : 0;
      by_role = parts == 2 && ring >= problem.voxels && reads && writes && !copies_source && !copies_sink;
      // Rings must take less room than the whole plane that they replace.
      if (!may_slide || 2 * parts * ring > problem.voxels) ring = 0;
      lay_out(parts);
      schedule(
          first_image, images, blocks * passes, threads,
          [&](const Task& task) {
            if (reads_in(task) && copies_source && !ring) source(task).pack_part(block_of(task), task.part);
          },
          [&](const Task& task) { share_out(task); });
    }
  }

 private:
  static bool fits_cache(const Problem& problem, int width) {
    return problem.voxels * width * sizeof(T) <= (1 << 19);
  }

  // Whether a copy of `width` channels is more than half the size of the forward pass's own tensors, with
  // `images` tensors like the input.
  static bool is_large(const Problem& problem, int width, int images) {
    const int64_t own =
        problem.channels * (images * problem.voxels + problem.points) *
            element_bytes(problem, problem.input.storage) +
        problem.sampling.dims * problem.points * element_bytes(problem, problem.coordinates.storage);
    return !fits_cache(problem, width) && 2 * width * problem.voxels * int64_t(sizeof(T)) > own;
  }

  double work() const {
    return double(problem.batch) * blocks *
           (4.0 * problem.points + (in_place && !writes ? 0 : problem.voxels));
  }

  // Returns the smallest ring that serves all the images.
  int64_t survey(int64_t images, int parts) {
    while (int64_t(surveys.size()) < images) surveys.emplace_back(problem);
    parallel(int(images) * parts, [&](int thread) {
      surveys[thread / parts].measure(*tiles[thread], first_image + thread / parts, {thread % parts, parts});
    });
    int64_t largest = 0;
    for (int64_t i = 0; i < images; ++i) largest = std::max(largest, surveys[i].find_windows());
    return largest;
  }

  // Whole planes that outgrow the cache are read in one pass, and summed into in others, in the same memory.
  void lay_out(int parts) {
    const bool apart = rounds > 1 || (copies_source && copies_sink && !ring && !fits_cache(problem, lanes));
    passes = apart ? reads + rounds : 1;
    const auto plane = [&](bool copied, int64_t voxels) {
      return copied ? room * (ring ? parts * (guard_voxels + ring) : plane_pitch(voxels, parts)) : 0;
    };
    const int64_t source_size = plane(copies_source, problem.voxels);
    sink_offset = apart ? 0 : source_size;
    slot_size = std::max(source_size, sink_offset + plane(copies_sink, ceil_div(problem.voxels, rounds)));
    const int64_t needed = slot_size * std::min<int64_t>(slots, problem.batch - first_image);
    if (needed <= planes_size) return;
    planes = Buffer<T>(0);
    planes = Buffer<T>(planes_size = needed);
  }

  bool reads_in(const Task& task) const { return reads && task.stage % passes == 0; }

  // Which of the thread's slabs the task sums into; negative if none.
  int round_of(const Task& task) const { return writes ? int(task.stage % passes) - (passes - rounds) : -1; }

  Block block_of(const Task& task) const {
    const int64_t first = task.stage / passes * room;
    const int channels = int(std::min<int64_t>(room, problem.channels - first));
    return {first, channels, lanes == 1 ? 1 : lanes_for<T>(std::max(channels, 2)), 0};
  }

  const Survey<T>& survey_of(const Task& task) const { return surveys[task.image - first_image]; }

  Source<T> source(const Task& task) const {
    T* buffer = copies_source ? planes.data + task.slot * slot_size : nullptr;
    return {problem, task.image, ring ? slab_buffer(buffer, room, task.part.index, ring) : buffer, 0, ring};
  }

  Sink<T> sink(const Task& task) const {
    T* buffer = copies_sink ? planes.data + task.slot * slot_size + sink_offset : nullptr;
    const Part share{task.part.index * rounds + std::max(round_of(task), 0), task.part.count * rounds};
    const Range slab = ring ? survey_of(task).slab(share) : share.slab(problem.voxels);
    const int64_t longest = ring ? ring : share.longest_slab(problem.voxels);
    return {problem, task.image, slab, slab_buffer(buffer, room, task.part.index, longest), ring};
  }

  // Under a scattered grid, picking out a slab's points costs as much as adding one channel of them. One of
  // two threads then does all the adding, and the other all the reading.
  void share_out(Task task) const {
    if (!by_role) return work_on(task, reads_in(task), round_of(task) >= 0);
    const bool reader = std::exchange(task.part, {0, 1}).index == 1;
    work_on(task, reader, !reader);
  }

  // A thread reads at its own share of the tiles, and visits the others for what they add to its slab.
  void work_on(const Task& task, bool reads_share, bool writing) const {
    const int64_t n = task.image, count = ceil_div(problem.points, tile_points);
    const Range own = reads_share ? Range{task.part.begin(count), task.part.end(count)} : Range{0, 0};
    const Range visited = writing ? Range{0, count} : own;
    const Block block = block_of(task);
    Source<T> from = source(task);
    Sink<T> to = sink(task);
    Tile<T>& tile = *tiles[task.thread];
    Backlog<T> backlog(problem, block, *tiles[writes ? threads + task.thread : task.thread], to);
    Columns<T> columns;

    if (writing) to.clear(block);
    for (int64_t index = visited.begin; index < visited.end; ++index) {
      const bool reading = own.holds(index), differentiates = reading && problem.grad_coordinates.data;
      const bool scatters = writing && (!surveyed || to.may_receive(survey_of(task).span(index)));
      if (!reading && !scatters) continue;
      tile.start(problem, index);
      tile.read_coordinates(problem, n, 0);
      const PointSet all = first_points(tile.count), points = reading ? all : to.may_receive(tile);
      if (!points) continue;
      if (problem.order > 0) tile.read_mask_and_directions(problem, n, 0);
      if (scatters || differentiates) read_cotangent(columns, block, tile, n);
      if (points != all) {
        backlog.take(tile, columns, points);
        continue;
      }

      tile.locate(problem, in_place, ring);
      if (reading) {
        if (ring) from.slide(block, survey_of(task).window(index));
        if (differentiates) tile.clear_products();
        read(tile, from, block, n, differentiates ? columns.values : nullptr);
        if (differentiates) write_gradient(tile, block, task);
      }
      if (scatters) {
        backlog.flush();
        if (ring) to.retire(block, survey_of(task).window(index).begin);
        to.begin_tile();
        to.add(tile, block, columns);
      }
    }
    if (writing) backlog.flush(), to.finish(block);
  }

  void read_cotangent(Columns<T>& columns, const Block& block, const Tile<T>& tile, int64_t n) const {
    const Rows& rows = problem.cotangent;
    with_row<T>(rows, rows.offset(n, block.first, tile.first),
                [&](const auto* first) { columns.read(block, first, rows.row, rows.point, tile.count); });
  }

  void read(Tile<T>& tile, const Source<T>& from, const Block& block, int64_t n, const T* columns) const {
    const Rows& output = problem.output;
    if (!output.data) return from.read(tile, block, nullptr, 0, columns);
    if (tile.count == tile.padded() && output.storage == Storage::working)
      return from.read(tile, block, output.at<T>(n, block.first, tile.first), output.row, columns);
    alignas(64) T rows[full_lanes<T>][tile_points];
    from.read(tile, block, rows[0], tile_points, columns);
    for (int c = 0; c < block.channels; ++c) tile.write(output, n, block.first + c, rows[c]);
  }

  // The grid's gradient is contiguous, with x first. It is rounded after the last block.
  void write_gradient(Tile<T>& tile, const Block& block, const Task& task) const {
    const Rows& result = problem.grad_coordinates;
    const int dims = problem.sampling.dims;
    const int64_t offset = result.offset(task.image, dims - 1, tile.first);
    const bool rounded = result.storage != Storage::working;
    alignas(64) T alone[3 * tile_points];
    T* sums = !rounded     ? static_cast<T*>(result.data) + offset
              : blocks > 1 ? unrounded.data + (task.slot * problem.points + tile.first) * dims
                           : alone;
    tile.differentiate(problem);
    dims == 2 ? join<2>(sums, tile, block.first > 0) : join<3>(sums, tile, block.first > 0);
    if (rounded && block.first + block.channels == problem.channels)
      with_row<T>(result, offset, [&](auto* to) { copy_rounded(to, sums, tile.count * dims); });
  }

  template <int D>
  static void join(T* __restrict to, const Tile<T>& tile, bool add) {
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
  const bool reads, writes, in_place;
  const int lanes;
  const bool copies_source, copies_sink;
  const int room;  // channels to a block
  const int64_t blocks;
  const int rounds;  // slabs that each thread sums in turn, where one would be too large
  const int threads, slots;
  Buffer<T> unrounded;  // a half-precision grid's gradient, while blocks add to it
  std::vector<OwnedTile<T>> tiles;
  std::vector<Survey<T>> surveys;
  Buffer<T> planes{0};
  int64_t planes_size = 0;

  // Of the images now being worked on.
  int64_t first_image = 0, ring = 0, slot_size = 0, sink_offset = 0;
  int passes = 1;
  bool surveyed = false, by_role = false;
};

}  // namespace equidyn::EQUIDYN_ISA
