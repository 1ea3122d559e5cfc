// A stable counting sort of one image's points, by the band of slices that each reads.
//
// Values move in two steps. A group of consecutive points is sorted within the cache, and then each of its
// runs, which holds its points of one band, is copied whole.
#pragma once

#include <numeric>
#include <vector>

#include "image.h"

namespace equidyn::EQUIDYN_ISA {

// The slice along the first axis that each of a tile's points is nearest to, after padding.
template <class T>
EQUIDYN_LOOP void nearest_slices(int32_t* slices, const Tile<T>& tile, Sampling s) {
  using L = FullLanes<T>;
  if (s.padding == Padding::zeros) s.padding = Padding::border;
  for (int p = 0; p < tile_points; p += L::count) {
    const auto slice = place<L, 1>(load<L::count>(tile.point[0][0] + p), s.size[0], s).pixel[0];
    store(slices + p, slice & ~(slice >> 31));
  }
}

template <class T>
class Bands {
 public:
  using Place = uint16_t;  // of a point within its sorted group

  // A band has 2^this slices.
  static int log_width(const Problem& problem) {
    int shift = 0;
    while ((problem.sampling.size[0] - 1) >> shift >= bands) ++shift;
    return shift;
  }

  explicit Bands(const Problem& problem)
      : problem(problem),
        groups(ceil_div(problem.points, group_points)),
        places(round_up(problem.points, tile_points)),
        runs(groups) {}

  void find(int64_t n, int threads) {
    for_groups(threads, [&](Range points, Runs& own) { sort_group(n, points, own); });
    int64_t total = 0;
    for (int b = 0; b < bands; ++b)
      for (Runs& own : runs) own.start[b] = std::exchange(total, total + own.length(b));
  }

  // Sorts points of N components each into the contiguous `to`.
  template <int N, class E>
  void sort(E* to, const E* from, int64_t point_step, int64_t component_step, int threads) {
    for_groups<E, N>(threads, [&](Range points, const Runs& own, E* group) {
      spread<N>(group, places.data + points.begin, from + points.begin * point_step, point_step,
                component_step, points.size());
      for_runs<N>(own, to, [&](E* run, int place, int length) { std::copy_n(group + place, length, run); });
    });
  }

  // Puts such points back in their first order. `spare` has room for them all.
  template <int N, class E>
  void restore(E* values, E* spare, int threads) {
    for_groups(threads, [&](Range points, const Runs&) {
      std::copy(values + points.begin * N, values + points.end * N, spare + points.begin * N);
    });
    for_groups<E, N>(threads, [&](Range points, const Runs& own, E* group) {
      for_runs<N>(own, spare,
                  [&](E* run, int place, int length) { std::copy_n(run, length, group + place); });
      collect<N>(values + points.begin * N, places.data + points.begin, group, points.size());
    });
  }

 private:
  static constexpr int bands = 256, group_points = 1 << 14;

  struct Runs {
    int place[bands + 1];  // within the sorted group
    int64_t start[bands];  // among all the sorted points
    int length(int b) const { return place[b + 1] - place[b]; }
  };

  void sort_group(int64_t n, Range points, Runs& own) {
    const int shift = log_width(problem);
    const OwnedTile<T> tile(problem);
    for (int64_t first = points.begin; first < points.end; first += tile_points) {
      alignas(64) int32_t slices[tile_points];
      (*tile).start(problem, first / tile_points);
      (*tile).read_first_coordinate(problem, n);
      nearest_slices(slices, *tile, problem.sampling);
      for (int p = 0; p < tile_points; ++p) places.data[first + p] = Place(slices[p] >> shift);
    }
    Place *const begin = places.data + points.begin, *const end = places.data + points.end;
    int next[bands + 1] = {};
    for (const Place* band = begin; band < end; ++band) ++next[*band + 1];
    std::partial_sum(next, next + bands + 1, next);
    std::copy_n(next, bands + 1, own.place);
    for (Place* band = begin; band < end; ++band) *band = Place(next[*band]++);
  }

  template <int N, class E>
  EQUIDYN_LOOP static void spread(E* __restrict group, const Place* place, const E* from, int64_t point_step,
                                  int64_t component_step, int64_t count) {
    for (int64_t p = 0; p < count; ++p)
      for (int j = 0; j < N; ++j) group[place[p] * N + j] = from[p * point_step + j * component_step];
  }

  template <int N, class E>
  EQUIDYN_LOOP static void collect(E* __restrict to, const Place* place, const E* group, int64_t count) {
    for (int64_t p = 0; p < count; ++p) std::memcpy(to + p * N, group + place[p] * N, N * sizeof(E));
  }

  // Calls f with each run's address among the sorted points, its place in the group and its length.
  template <int N, class E, class F>
  static void for_runs(const Runs& own, E* sorted, const F& f) {
    constexpr int ahead = 4;  // Runs are too short for the processor to prefetch by itself.
    for (int b = 0; b < bands; ++b) {
      if (b + ahead < bands)
        for (int i = 0; i < own.length(b + ahead) * N + 64 / int(sizeof(E)); i += 64 / sizeof(E))
          __builtin_prefetch(sorted + own.start[b + ahead] * N + i);
      f(sorted + own.start[b] * N, own.place[b] * N, own.length(b) * N);
    }
  }

  // With E, f also gets room for a group of N components a point.
  template <class E = char, int N = 0, class F>
  void for_groups(int most_threads, const F& f) {
    const int threads = int(std::min<int64_t>(most_threads, groups));
    parallel(threads, [&](int thread) {
      const Buffer<E> room(group_points * N);
      const Part part{thread, threads};
      for (int64_t i = part.begin(groups); i < part.end(groups); ++i) {
        const Range points{i * group_points, std::min((i + 1) * group_points, problem.points)};
        if constexpr (N > 0) f(points, runs[i], room.data);
        else f(points, runs[i]);
      }
    });
  }

  const Problem& problem;
  const int64_t groups;
  Buffer<Place> places;
  std::vector<Runs> runs;
};

}  // namespace equidyn::EQUIDYN_ISA
