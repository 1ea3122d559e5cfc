// The steps of one chunk, and where in its scratch memory each keeps its arrays.
//
// A `Runner` is the GPU or its emulation. It has `run(thread, count)`, `sort(buffers, count, bits, memory,
// bytes)`, which is stable and leaves its result in either pair of buffers, and `sort_bytes(count, bits)`.
#pragma once

#include <algorithm>

#include "read.h"
#include "scatter.h"

namespace equidyn {

// The two halves of each array of a sort. `current` holds the data.
struct SortBuffers {
  Key* keys[2];
  Entry* samples[2];
  int current;
};

template <class T, class Runner>
class Steps {
 public:
  // With `scratch` 0, nothing is run, and only its size is found.
  Steps(const Problem& problem, const Chunk& chunk, uintptr_t scratch, Runner& runner)
      : work{problem, chunk, problem.channels / problem.offset_groups, chunk.images * problem.offset_groups,
             0},
        scratch(scratch),
        runner(runner) {
    work.samples = work.planes * problem.kernel_taps * chunk.points;
    if (problem.sampling.normalised)
      work.chunk.samples = own_part(problem.output), work.chunk.cotangent = own_part(problem.cotangent);
  }

  // Returns the bytes of scratch used. The scatter comes first, since the samples may replace the cotangent.
  size_t operator()() {
    const Problem& problem = work.problem;
    const bool differentiates = problem.grad_coordinates.data || problem.grad_mask.data;
    with_shape(problem.sampling, [&](auto shape) {
      constexpr int D = decltype(shape)::dims, K = decltype(shape)::width;
      if (problem.grad_input) scatter<D, K>();
      used = 0;
      if (differentiates) gather<D, K, true>();
      else if (work.chunk.samples.data) gather<D, K, false>();
    });
    return std::max<size_t>(most_used, 1);
  }

 private:
  // One round's packed cotangent should stay in the L2 cache.
  static constexpr int64_t bytes_of_a_round = 20 << 20;

  Work work;
  uintptr_t scratch;
  Runner& runner;
  size_t used = 0, most_used = 0;

  Rows own_part(Rows rows) const {
    const int64_t size = element_bytes(work.problem, rows.storage);
    const int64_t skipped = rows.offset(work.chunk.first_image, 0, work.chunk.first_point);
    if (rows.data) rows.data = static_cast<char*>(rows.data) + skipped * size;
    return rows;
  }

  template <class Element>
  Element* reserve(int64_t count) {
    const uintptr_t start = scratch + used;
    used += divided_up(count * sizeof(Element), 256) * 256;
    most_used = std::max(most_used, used);
    return reinterpret_cast<Element*>(start);
  }

  template <class Thread>
  void run(const Thread& thread, int64_t count) {
    if (scratch && count > 0) runner.run(thread, count);
  }

  template <int D, int K, bool Differentiates>
  void gather() {
    const int64_t voxels = work.problem.voxels;
    // Packing pays if most voxels are read, and more than once. Tricubic has no registers to spare for it.
    if constexpr (K == 2 || (K == 4 && D == 2)) {
      if (work.channels > 2 && voxels < (int64_t(1) << 31) && 2 * work.samples >= work.planes * voxels) {
        const int64_t count = work.planes * divided_up(work.channels, read_width) * voxels;
        auto* packed = reserve<Packet<T, read_width>>(count);
        run(PackInput<T>{work, packed}, count);
        return run(Read<T, D, K, read_width, Differentiates>{work, packed}, work.samples);
      }
    }
    run(Read<T, D, K, 1, Differentiates>{work, nullptr}, work.samples);
  }

  template <int D, int K>
  void scatter() {
    constexpr int taps = Stencil<OneLane<T>, D, K>::taps;
    const Cells cells = sort_by_cell<D, K>();
    T* weights = reserve<T>(taps * work.samples);
    run(Weigh<T, D, K>{work, cells.sample, weights}, work.samples);
    if (work.channels == 1) sum<K, 1>(cells, weights, taps);
    else if (work.channels <= 4) sum<K, 4>(cells, weights, taps);
    else sum<K, 8>(cells, weights, taps);
  }

  template <int D, int K>
  Cells sort_by_cell() {
    const int64_t samples = work.samples;
    Cells cells{1, 0, nullptr, nullptr, nullptr};
    for (int axis = 0; axis < D; ++axis) cells.per_plane *= work.problem.sampling.size[axis] + K - 1;
    cells.count = work.planes * cells.per_plane;
    int bits = 1;
    while (cells.count >> bits) ++bits;

    SortBuffers buffers{{reserve<Key>(samples), reserve<Key>(samples)},
                        {reserve<Entry>(samples), reserve<Entry>(samples)},
                        0};
    const size_t sort_bytes = runner.sort_bytes(samples, bits), before = used;
    char* sort_memory = reserve<char>(sort_bytes);
    run(FindCell<T, D, K>{work, cells.count, buffers.keys[0], buffers.samples[0]}, samples);
    if (scratch) runner.sort(buffers, samples, bits, sort_memory, sort_bytes);
    used = before;
    cells.keys = buffers.keys[buffers.current], cells.sample = buffers.samples[buffers.current];

    // With few samples in a large image, searching them is quick, and the table would dwarf all other
    // scratch.
    if (cells.count <= 16 * samples) {
      Entry* starts = reserve<Entry>(cells.count + 1);
      run(FindStart{cells, samples, starts}, cells.count + 1);
      cells.starts = starts;
    }
    return cells;
  }

  template <int K, int W>
  void sum(const Cells& cells, const T* weights, int taps) {
    using Block = Packet<T, W>;
    const int64_t blocks = divided_up(work.channels, W);
    const int64_t at_once = std::clamp<int64_t>(bytes_of_a_round / (work.samples * sizeof(Block)), 1, blocks);
    Round<T, W> round{work, cells, 0, taps, Entry(std::max(64, 4 * taps)), weights, nullptr, nullptr};
    round.cotangent = reserve<Block>(at_once * work.samples);
    round.sums_of_a_run = reserve<Block>(at_once * round.runs() * taps);
    for (int64_t first = 0; first < blocks; first += at_once) {
      const int64_t count = std::min(at_once, blocks - first);
      round.first_channel = first * W;
      run(PackCotangent<T, W>{round}, count * work.samples);
      run(SumRun<T, W>{round}, count * round.runs() * taps);
      run(SumVoxel<T, K, W>{round}, count * work.planes * work.problem.voxels);
    }
  }
};

template <class Runner>
size_t run_steps(const Problem& problem, const Chunk& chunk, uintptr_t scratch, Runner runner) {
  if (problem.is_double) return Steps<double, Runner>(problem, chunk, scratch, runner)();
  return Steps<float, Runner>(problem, chunk, scratch, runner)();
}

}  // namespace equidyn
