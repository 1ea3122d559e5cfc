// Sampling a large image under a scattered grid. Nearly every tap would miss the cache, so the points are
// sorted first. They then move steadily through the image, like those of a smooth grid.
//
// The input's gradient is summed in the sorted order; no other result changes by a bit. So where that is
// wanted, whether an image is sorted may depend on no count of threads, and on no other image.
#pragma once

#include <optional>

#include "bands.h"
#include "sampler.h"

namespace equidyn::EQUIDYN_ISA {

inline Problem images_of(const Problem& problem, Range images) {
  Problem some = problem;
  some.batch = images.size();
  advance(problem, some.input, images.begin * problem.input.batch);
  for (Rows* rows :
       {&some.cotangent, &some.coordinates, &some.directions, &some.output, &some.grad_coordinates})
    advance(problem, *rows, images.begin * rows->batch);
  const int64_t bytes =
      problem.channels * problem.voxels * element_bytes(problem, problem.grad_input_storage);
  if (some.grad_input) some.grad_input = static_cast<char*>(some.grad_input) + images.begin * bytes;
  return some;
}

template <class T>
class SortedSampler {
 public:
  static bool suits(const Problem& problem, int threads) {
    const Sampling& s = problem.sampling;
    const int64_t plane = problem.voxels * lanes_for<T>(problem.channels) * sizeof(T);
    // While the last-level cache serves the taps, sorting costs more than it saves. It pays soonest where
    // threads add to the image, and latest where a few channels are only read.
    const int64_t large = (problem.grad_input ? 4 : problem.channels > 2 ? 8 : 16) << 20;
    if (plane < large || s.size[0] < fewest_slices || problem.points < 2 * samples * tile_points ||
        used_in_place(problem))
      return false;
    return has_room(problem, problem.grad_input ? 2 : threads);
  }

  // Whether most points are far from the one before, judged by a few tiles.
  static bool is_scattered(const Problem& problem, int64_t n) {
    const OwnedTile<T> tile(problem);
    int jumps = 0;
    for (int i = 0; i < samples; ++i) {
      alignas(64) int32_t slices[tile_points];
      (*tile).start(problem, problem.points / tile_points * (2 * i + 1) / (2 * samples));
      (*tile).read_first_coordinate(problem, n);
      nearest_slices(slices, *tile, problem.sampling);
      for (int p = 1; p < tile_points; ++p)
        jumps += std::abs(slices[p] - slices[p - 1]) > problem.sampling.size[0] / 8;
    }
    return 2 * jumps > samples * tile_points;
  }

  SortedSampler(const Problem& problem, int threads)
      : problem(problem), threads(threads), bands(problem), scratch(scratch_bytes(problem)) {}

  void run(int64_t n) {
    const Problem image = images_of(problem, {n, n + 1});
    bands.find(n, threads);
    Problem sorted = image;
    char* unused = scratch.data;
    sorted.coordinates = sort_vectors(image.coordinates, 1, unused);
    if (image.order > 0) sorted.directions = sort_vectors(image.directions, image.order, unused);
    if (image.cotangent.data) sorted.cotangent = sort_channels(image.cotangent, unused);
    int sampling_threads = threads;  // each of which holds a window
    while (sampling_threads > 2 && !has_room(problem, sampling_threads)) --sampling_threads;
    Sampler<T>(sorted, sampling_threads).run();
    if (image.output.data) restore_channels(image.output);
    if (image.grad_coordinates.data) restore_vectors(image.grad_coordinates);
  }

 private:
  static constexpr int fewest_slices = 32, samples = 16;

  // Rows begin on cache lines.
  static int64_t row_bytes(const Problem& problem, const Rows& rows) {
    return rows.data ? pitch(problem) * element_bytes(problem, rows.storage) : 0;
  }
  static int64_t pitch(const Problem& problem) { return round_up(problem.points, 32); }

  // It holds the sorted operands, and later a copy of one result at a time.
  static int64_t scratch_bytes(const Problem& p) {
    const int dims = p.sampling.dims;
    return std::max({dims * (row_bytes(p, p.coordinates) + p.order * row_bytes(p, p.directions)) +
                         p.channels * row_bytes(p, p.cotangent),
                     row_bytes(p, p.output), dims * row_bytes(p, p.grad_coordinates)});
  }

  // The first two passes may take half as much again as their own tensors.
  static bool has_room(const Problem& p, int threads) {
    const int64_t places = p.points * sizeof(typename Bands<T>::Place);
    return p.order > 0 || 2 * (places + scratch_bytes(p) + copy_bytes(p, threads)) <= own_bytes(p);
  }

  static int64_t own_bytes(const Problem& p) {
    const int64_t images =
        element_bytes(p, p.input.storage) + (p.grad_input ? element_bytes(p, p.grad_input_storage) : 0);
    return p.channels * (p.voxels * images + row_bytes(p, p.output) + row_bytes(p, p.cotangent)) +
           p.sampling.dims * (row_bytes(p, p.coordinates) + row_bytes(p, p.grad_coordinates));
  }

  // What the sampler copies of the image and its gradient.
  static int64_t copy_bytes(const Problem& p, int threads) {
    const Sampling& s = p.sampling;
    const int lanes = Sampler<T>::choose_lanes(p);
    const int64_t plane =
        p.voxels * (lanes > 1 ? lanes : std::min<int64_t>(p.channels, full_lanes<T>)) * sizeof(T);
    if (lanes == 1) {
      const bool rounds = p.grad_input && p.grad_input_storage != Storage::working;
      return rounds || Run(p).voxels < p.voxels ? plane : 0;
    }
    // Where the padding wraps, a point can reach across the image. Otherwise a window spans two bands.
    if (s.padding == Padding::reflection || s.padding == Padding::periodic) return plane;
    const int64_t window = ((2 << Bands<T>::log_width(p)) + std::max(s.width, 2)) * (p.voxels / s.size[0]);
    int64_t ring = 1;
    while (ring < window) ring *= 2;
    if (2 * threads * ring > p.voxels) return plane;
    return (p.grad_input ? 2 : 1) * threads * ring * lanes * sizeof(T);
  }

  // Sorts `count` tensors like the grid into the memory at `unused`, with x first, and moves `unused` on.
  Rows sort_vectors(const Rows& from, int count, char*& unused) {
    const int dims = problem.sampling.dims;
    Rows to{unused, dims * pitch(problem), 0, -1, dims, from.storage};
    unused += count * dims * row_bytes(problem, from);
    for (int i = 0; i < count; ++i)
      with_row<T>(from, from.offset(0, dims - 1, 0, i), [&](auto* x) {
        const auto sorted = static_cast<decltype(x)>(to.data) + i * to.order;
        dims == 2 ? bands.template sort<2>(sorted, x, from.point, -from.row, threads)
                  : bands.template sort<3>(sorted, x, from.point, -from.row, threads);
      });
    advance(problem, to, dims - 1);
    return to;
  }

  void restore_vectors(const Rows& rows) {
    with_row<T>(rows, 1 - problem.sampling.dims, [&](auto* x) {
      const auto spare = reinterpret_cast<decltype(x)>(scratch.data);
      problem.sampling.dims == 2 ? bands.template restore<2>(x, spare, threads)
                                 : bands.template restore<3>(x, spare, threads);
    });
  }

  Rows sort_channels(const Rows& from, char* memory) {
    const Rows to{memory, 0, 0, pitch(problem), 1, from.storage};
    for_channels(true, [&](int64_t c, int, int sharing) {
      with_row<T>(from, c * from.row, [&](auto* row) {
        bands.template sort<1>(static_cast<decltype(row)>(to.data) + c * to.row, row, from.point, 0, sharing);
      });
    });
    return to;
  }

  void restore_channels(const Rows& rows) {
    const bool spare_for_each = threads * row_bytes(problem, rows) <= scratch_bytes(problem);
    for_channels(spare_for_each, [&](int64_t c, int thread, int sharing) {
      with_row<T>(rows, c * rows.row, [&](auto* row) {
        const auto spare = reinterpret_cast<decltype(row)>(scratch.data) + thread * pitch(problem);
        bands.template restore<1>(row, spare, sharing);
      });
    });
  }

  // Calls f(channel, thread, the threads that share it). With `whole`, threads take whole channels while
  // there are enough, and so pass no cache lines to each other.
  template <class F>
  void for_channels(bool whole, const F& f) const {
    const int64_t each = whole ? problem.channels / threads : 0;
    if (each > 0)
      parallel(threads, [&](int thread) {
        for (int64_t i = 0; i < each; ++i) f(thread * each + i, thread, 1);
      });
    for (int64_t c = threads * each; c < problem.channels; ++c) f(c, 0, threads);
  }

  const Problem& problem;
  const int threads;
  Bands<T> bands;
  Buffer<char> scratch;
};

template <class T>
void sample(const Problem& problem, int threads) {
  int64_t done = 0;
  const auto as_they_are = [&](int64_t end) {
    const Problem some = images_of(problem, {done, end});
    if (some.batch > 0) Sampler<T>(some, threads).run();
  };
  if (SortedSampler<T>::suits(problem, threads)) {
    std::optional<SortedSampler<T>> sorted;
    for (int64_t n = 0; n < problem.batch; ++n) {
      if (!SortedSampler<T>::is_scattered(problem, n)) continue;
      if (done < n) sorted.reset(), as_they_are(n);
      if (!sorted) sorted.emplace(problem, threads);
      sorted->run(n);
      done = n + 1;
    }
  }
  as_they_are(problem.batch);
}

}  // namespace equidyn::EQUIDYN_ISA
