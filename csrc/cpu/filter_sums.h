// The gradients of a convolution's weight and bias. They are summed within a segment of tiles, then over the
// segments of an image, then over the batch. None of those depends on the threads.
#pragma once

#include "matmul.h"
#include "schedule.h"

namespace equidyn::EQUIDYN_ISA {

template <class T>
class FilterSums {
 public:
  FilterSums(const Problem& problem, int threads)
      : problem(problem),
        threads(threads),
        group_in(problem.channels / problem.weight_groups),
        group_out(problem.out_channels / problem.weight_groups),
        padded_out(round_up(group_out, W)),
        wanted(problem.grad_weight || problem.grad_bias),
        size(wanted ? bias_row(problem.weight_groups) : 0),
        segments(count_segments()),
        wave(wanted ? std::min(problem.batch, threads * std::max<int64_t>(1, (1 << 17) / (segments * size)))
                    : problem.batch),
        partial(wave * segments * size),
        transposed(wanted ? threads * problem.weight_groups * tile_points * padded_out : 0),
        total(size) {
    std::fill_n(total.data, size, 0.0);
  }

  int64_t segments_per_image() const { return segments; }
  int64_t images_per_wave() const { return wave; }

  // One thread's hold on the partial sum of one segment.
  struct Segment {
    T* sum;         // [kernel tap][input channel][output of its group], then the bias by weight group
    T* transposed;  // the current tile's cotangent, as [weight group][point][output of the group]
  };

  Segment open(const Task& task, int64_t segment) const {
    if (!wanted) return {};
    T* sum = partial.data + (task.image % wave * segments + segment) * size;
    std::fill_n(sum, size, T(0));
    return {sum, transposed.data + task.thread * problem.weight_groups * tile_points * padded_out};
  }

  // `cotangent` is [output channel][point of the tile].
  void begin_tile(Segment segment, const T* cotangent, int points) const {
    const T one = 1;
    for (int64_t group = 0; wanted && group < problem.weight_groups; ++group) {
      T* columns = segment.transposed + group * tile_points * padded_out;
      for (int64_t o = 0; o < group_out; o += W)
        pack<W>(columns + o, padded_out, cotangent + (group * group_out + o) * tile_points, tile_points, 1,
                int(std::min<int64_t>(W, group_out - o)), tile_points);
      if (problem.grad_bias)
        matmul<T>({1, padded_out, points}, {&one, 0, 0}, {columns, padded_out},
                  {segment.sum + bias_row(group), 0}, true);
    }
  }

  // `samples` is [channel from `first` on][point of the tile], within one weight group.
  void add(Segment segment, int64_t tap, int64_t first, int64_t channels, const T* samples,
           int points) const {
    if (!problem.grad_weight) return;
    const T* columns = segment.transposed + first / group_in * tile_points * padded_out;
    matmul<T>({channels, padded_out, points}, {samples, tile_points}, {columns, padded_out},
              {segment.sum + weight_row(tap, first), padded_out}, true);
  }

  void end_wave(int64_t images) {
    const int parts = useful_threads(threads, double(images) * segments * size / W);
    parallel(parts, [&](int index) {
      const Part part{index, parts};
      for (int64_t i = part.begin(size / W) * W, end = part.end(size / W) * W; i < end; i += W)
        for (int64_t image = 0; image < images; ++image) {
          Vector<T> sum{};
          for (int64_t segment = 0; segment < segments; ++segment)
            sum += load<W>(partial.data + (image * segments + segment) * size + i);
          for (int lane = 0; lane < W; ++lane) total.data[i + lane] += sum[lane];
        }
    });
  }

  void write_gradients() const {
    for (int64_t o = 0, i = 0; wanted && o < problem.out_channels; ++o) {
      const int64_t group = o / group_out;
      const double* column = total.data + o % group_out;
      if (problem.grad_bias)
        write_element(problem.grad_bias, problem.grad_bias_storage, o, T(column[bias_row(group)]));
      for (int64_t c = 0; problem.grad_weight && c < group_in; ++c)
        for (int64_t tap = 0; tap < problem.kernel_taps; ++tap)
          write_element(problem.grad_weight, problem.grad_weight_storage, i++,
                        T(column[weight_row(tap, group * group_in + c)]));
    }
  }

 private:
  static constexpr int W = full_lanes<T>;

  int64_t weight_row(int64_t tap, int64_t channel) const {
    return (tap * problem.channels + channel) * padded_out;
  }
  int64_t bias_row(int64_t group) const {
    return weight_row(problem.grad_weight ? problem.kernel_taps : 0, group);
  }

  // Enough to share an image among threads, but not so many that the partial sums cost time or memory.
  int64_t count_segments() const {
    const int64_t tiles = ceil_div(problem.points, tile_points);
    return wanted ? std::clamp<int64_t>(tiles / 4, 1, std::clamp<int64_t>((1 << 22) / size, 4, 64)) : tiles;
  }

  const Problem& problem;
  const int threads;
  const int64_t group_in, group_out, padded_out;
  const bool wanted;
  const int64_t size, segments;
  const int64_t wave;  // images whose partial sums exist at one time
  Buffer<T> partial, transposed;
  Buffer<double> total;
};

}  // namespace equidyn::EQUIDYN_ISA
