// Deformable convolution and its derivatives: the sampler's loops around a matrix product, one tile of
// points and one kernel tap at a time, so that the sampled columns never leave the cache.
#pragma once

#include <vector>

#include "matmul.h"
#include "schedule.h"

namespace equidyn::EQUIDYN_ISA {

template <class T>
class Convolution {
 public:
  Convolution(const Problem& problem, int most_threads)
      : problem(problem),
        in_place(used_in_place(problem)),
        group_in(problem.channels / problem.weight_groups),
        group_out(problem.out_channels / problem.weight_groups),
        padded_out(round_up(group_out, W)),
        gathers(problem.output.data || problem.grad_weight),
        differentiates(problem.grad_coordinates.data || problem.grad_mask.data),
        sums(problem.grad_weight || problem.grad_bias),
        tile_count(ceil_div(problem.points, tile_points)),
        sum_size(sums ? (problem.kernel_taps * problem.channels + problem.weight_groups) * padded_out : 0),
        segments(count_segments()),
        threads(useful_threads(most_threads, work())),
        pitch(plane_pitch(problem, threads)),
        weights(problem.out_channels * group_in * problem.kernel_taps) {
    cut_into_pieces();
    const T* weight = static_cast<const T*>(problem.weight);
    const int64_t filters = problem.out_channels * group_in;
    for (int64_t tap = 0; tap < problem.kernel_taps; ++tap)
      for (int64_t i = 0; i < filters; ++i)
        weights.data[tap * filters + i] = weight[i * problem.kernel_taps + tap];

    const int64_t size = in_place ? 0 : std::min<int64_t>(threads, problem.batch) * total_lanes * pitch;
    if (gathers || differentiates) sources = Buffer<T>(size);
    if (problem.grad_input) sinks = Buffer<T>(size);
    scratch.reserve(threads);
    for (int thread = 0; thread < threads; ++thread) scratch.emplace_back(*this);
  }

  // The weight's gradient is summed by segment of tiles, then by image, then over the batch. None of those
  // depends on the threads; waves only bound how many partial sums exist at a time.
  void run() {
    const int64_t per_image = segments * sum_size;
    const int64_t wave = !sums
                             ? problem.batch
                             : std::min(problem.batch, threads * std::max<int64_t>(1, (1 << 17) / per_image));
    Buffer<T> partial(wave * per_image);
    Buffer<double> total(sum_size);
    std::fill_n(total.data, sum_size, 0.0);
    for (int64_t first = 0; first < problem.batch; first += wave) {
      const int64_t images = std::min(wave, problem.batch - first);
      schedule(
          first, images, 1, threads,
          [&](const Task& task) {
            if (!sources.data) return;
            for (const Block& block : blocks) source(task).pack_part(block, task.part);
          },
          [&](const Task& task) { work_on(task, partial.data + (task.image - first) * per_image); });
      if (sums) reduce(partial.data, images, total.data);
    }
    if (sums) write_sums(total.data);
  }

 private:
  static constexpr int W = full_lanes<T>;

  // A run of channels within one weight group and one offset group.
  struct Piece {
    int64_t first, channels, weight_group, offset_group;
    size_t first_block, end_block;
    bool opens, closes;  // its offset group
  };

  struct Scratch {
    OwnedTile<T> tile;
    Buffer<T> sampled, pulled;    // [channel of a piece][point]: the samples, and their cotangent
    Buffer<T> output, cotangent;  // [output channel][point]
    Buffer<T> transposed;         // [weight group][point][output channel]
    Buffer<T> origin;             // [axis][point]: output position times stride

    explicit Scratch(const Convolution& c)
        : tile(c.problem),
          sampled(c.group_in * tile_points),
          pulled(c.group_in * tile_points),
          output(c.problem.out_channels * tile_points),
          cotangent(c.problem.out_channels * tile_points),
          transposed(c.problem.weight_groups * tile_points * c.padded_out),
          origin(3 * tile_points) {}
  };

  double work() const {
    return double(problem.batch) * problem.points * problem.kernel_taps * ceil_div(problem.channels, W) *
           (4 + group_out);
  }

  int64_t count_segments() const {
    if (!sums) return tile_count;
    return std::clamp<int64_t>(tile_count / 4, 1, std::clamp<int64_t>((1 << 22) / sum_size, 4, 64));
  }

  void cut_into_pieces() {
    const int64_t shared = problem.channels / problem.offset_groups;
    for (int64_t first = 0, end; first < problem.channels; first = end) {
      end = std::min((first / group_in + 1) * group_in, (first / shared + 1) * shared);
      const size_t first_block = blocks.size();
      for (int64_t c = first; c < end; c += blocks.back().channels) {
        const int lanes = lanes_for<T>(end - c);
        blocks.push_back({c, int(std::min<int64_t>(lanes, end - c)), lanes, total_lanes});
        total_lanes += lanes;
      }
      pieces.push_back({first, end - first, first / group_in, first / shared, first_block, blocks.size(),
                        first % shared == 0, end % shared == 0});
    }
  }

  T* planes(const Buffer<T>& buffer, const Task& task) const {
    return buffer.data ? buffer.data + task.slot * total_lanes * pitch : nullptr;
  }
  Source<T> source(const Task& task) const { return {problem, task.image, planes(sources, task), pitch}; }

  void work_on(const Task& task, T* partial) const {
    const Source<T> from = source(task);
    Sink<T> sink(problem, task.image, planes(sinks, task), pitch, task.part);
    if (problem.grad_input)
      for (const Block& block : blocks) sink.clear(block);
    for (int64_t segment = 0; segment < segments; ++segment) {
      const bool own = segment >= task.part.begin(segments) && segment < task.part.end(segments);
      if (!own && !problem.grad_input) continue;
      T* sum = partial + segment * sum_size;
      if (own) std::fill_n(sum, sum_size, T(0));
      for (int64_t i = tile_count * segment / segments; i < tile_count * (segment + 1) / segments; ++i)
        work_on_tile(scratch[task.thread], task.image, i, own, from, sink, sum);
    }
    if (problem.grad_input)
      for (const Block& block : blocks) sink.finish(block);
  }

  // Another thread's tile (`own` is false) is visited only for what it adds to this thread's slab.
  void work_on_tile(const Scratch& s, int64_t n, int64_t index, bool own, const Source<T>& from,
                    Sink<T>& sink, T* sum) const {
    Tile<T>& tile = *s.tile;
    tile.start(problem, index);
    find_origins(s);
    bool has_cotangent = own && problem.cotangent.data;
    if (has_cotangent) read_cotangent(s, n);
    if (own && sums) begin_sums(s, sum);
    if (own && problem.output.data) begin_output(s);

    for (int64_t tap = 0; tap < problem.kernel_taps; ++tap) {
      bool scatters = false;
      for (const Piece& piece : pieces) {
        const int64_t site = piece.offset_group * problem.kernel_taps + tap;
        if (piece.opens) {
          read_positions(s, n, site, tap);
          scatters = own || sink.may_receive(tile);
          if (scatters) tile.read_mask_and_directions(problem, n, site), tile.locate(problem, in_place);
          scatters = scatters && problem.grad_input && sink.select(tile);
          if (own && differentiates) tile.clear_products();
        }
        if (scatters && !has_cotangent) read_cotangent(s, n), has_cotangent = true;
        if (own || scatters) sample(s, piece, tap, own ? &from : nullptr, scatters ? &sink : nullptr);
        if (own) use_samples(s, piece, tap, sum);
        if (piece.closes && own && differentiates) write_point_gradients(tile, n, site);
      }
    }
    if (own && problem.output.data)
      for (int64_t o = 0; o < problem.out_channels; ++o)
        write_row(problem.output.at<T>(n, o, tile.first), s.output.data + o * tile_points, tile.count);
  }

  const T* weights_of(const Piece& piece, int64_t tap) const {
    return weights.data + (tap * problem.out_channels + piece.weight_group * group_out) * group_in +
           piece.first % group_in;
  }

  // Reads a piece from the image, and takes the cotangent back through the weight to the points and the
  // input.
  void sample(const Scratch& s, const Piece& piece, int64_t tap, const Source<T>* from,
              const Sink<T>* sink) const {
    Tile<T>& tile = *s.tile;
    const bool pulls = sink || (from && differentiates);
    if (pulls)
      Product<T>{piece.channels,
                 tile.padded(),
                 group_out,
                 weights_of(piece, tap),
                 1,
                 group_in,
                 s.cotangent.data + piece.weight_group * group_out * tile_points,
                 tile_points,
                 s.pulled.data,
                 tile_points,
                 false}
          .run();
    Columns<T> columns;
    for (size_t b = piece.first_block; b < piece.end_block; ++b) {
      const Block& block = blocks[b];
      const int64_t row = (block.first - piece.first) * tile_points;
      if (pulls) columns.read(block, s.pulled.data + row, tile_points, 1, tile.padded());
      if (from && (gathers || differentiates))
        from->read(tile, block, gathers ? s.sampled.data + row : nullptr, tile_points,
                   differentiates ? columns.values : nullptr);
      if (sink) sink->add(tile, block, columns);
    }
  }

  // Feeds the samples of a piece to the output and to the weight's gradient.
  void use_samples(const Scratch& s, const Piece& piece, int64_t tap, T* sum) const {
    const Tile<T>& tile = *s.tile;
    if (problem.output.data)
      Product<T>{group_out,
                 tile.padded(),
                 piece.channels,
                 weights_of(piece, tap),
                 group_in,
                 1,
                 s.sampled.data,
                 tile_points,
                 s.output.data + piece.weight_group * group_out * tile_points,
                 tile_points,
                 true}
          .run();
    if (problem.grad_weight)
      Product<T>{piece.channels,
                 padded_out,
                 tile.count,
                 s.sampled.data,
                 tile_points,
                 1,
                 s.transposed.data + piece.weight_group * tile_points * padded_out,
                 padded_out,
                 sum + (tap * problem.channels + piece.first) * padded_out,
                 padded_out,
                 true}
          .run();
  }

  void find_origins(const Scratch& s) const {
    const Window& window = problem.window;
    const int last = problem.sampling.dims - 1;
    for (int p = 0; p < tile_points;) {
      int64_t rest = (*s.tile).first + p;
      const int run =
          int(std::min<int64_t>(tile_points - p, window.output[last] - rest % window.output[last]));
      for (int axis = last; axis >= 0; rest /= window.output[axis--]) {
        const T start = T(rest % window.output[axis] * window.stride[axis]),
                step = axis == last ? window.stride[axis] : 0;
        for (int i = 0; i < run; ++i) s.origin.data[axis * tile_points + p + i] = start + step * T(i);
      }
      p += run;
    }
  }

  void read_positions(const Scratch& s, int64_t n, int64_t site, int64_t tap) const {
    Tile<T>& tile = *s.tile;
    tile.read_coordinates(problem, n, site);
    for (int axis = 0; axis < problem.sampling.dims; ++axis) {
      const T shift = T(tap_origin(problem.window, problem.sampling.dims, tap, axis));
      T* position = tile.point[0][axis];
      for (int p = 0; p < tile_points; p += W)
        store(position + p,
              (load<W>(s.origin.data + axis * tile_points + p) + shift) + load<W>(position + p));
    }
  }

  void read_cotangent(const Scratch& s, int64_t n) const {
    const Tile<T>& tile = *s.tile;
    for (int64_t o = 0; o < problem.out_channels; ++o)
      read_row(s.cotangent.data + o * tile_points, problem.cotangent.at<T>(n, o, tile.first),
               problem.cotangent.point, tile.count);
  }

  void begin_output(const Scratch& s) const {
    const T* bias = static_cast<const T*>(problem.bias);
    for (int64_t o = 0; o < problem.out_channels; ++o)
      std::fill_n(s.output.data + o * tile_points, tile_points, bias ? bias[o] : T(0));
  }

  // A sum holds [kernel tap][input channel][output of its group], then the bias as [weight group][output].
  T* bias_sum(T* sum, int64_t group) const {
    return sum + (problem.kernel_taps * problem.channels + group) * padded_out;
  }

  void begin_sums(const Scratch& s, T* sum) const {
    const T one = 1;
    for (int64_t group = 0; group < problem.weight_groups; ++group) {
      T* transposed = s.transposed.data + group * tile_points * padded_out;
      for (int64_t o = 0; o < group_out; o += W)
        pack<W>(transposed + o, padded_out, s.cotangent.data + (group * group_out + o) * tile_points,
                tile_points, 1, int(std::min<int64_t>(W, group_out - o)), tile_points);
      if (problem.grad_bias)
        Product<T>{1,          padded_out, (*s.tile).count,      &one, 0,   0,
                   transposed, padded_out, bias_sum(sum, group), 0,    true}
            .run();
    }
  }

  void write_point_gradients(Tile<T>& tile, int64_t n, int64_t site) const {
    const int dims = problem.sampling.dims;
    tile.differentiate(problem);
    if (problem.grad_coordinates.data)
      for (int axis = 0; axis < dims; ++axis)
        write_row(problem.grad_coordinates.at<T>(n, site * dims + axis, tile.first), tile.gradient[axis],
                  tile.count);
    if (problem.grad_mask.data)
      write_row(problem.grad_mask.at<T>(n, site, tile.first), tile.gradient[dims], tile.count);
  }

  void reduce(const T* partial, int64_t images, double* total) const {
    const int parts = useful_threads(threads, double(images) * segments * sum_size / W);
    parallel(parts, [&](int index) {
      const Part part{index, parts};
      for (int64_t i = part.begin(sum_size / W) * W, end = part.end(sum_size / W) * W; i < end; i += W)
        for (int64_t image = 0; image < images; ++image) {
          Vector<T> sum{};
          for (int64_t segment = 0; segment < segments; ++segment)
            sum += load<W>(partial + (image * segments + segment) * sum_size + i);
          for (int lane = 0; lane < W; ++lane) total[i + lane] += sum[lane];
        }
    });
  }

  void write_sums(const double* total) const {
    T *weight = static_cast<T*>(problem.grad_weight), *bias = static_cast<T*>(problem.grad_bias);
    const int64_t taps = problem.kernel_taps;
    for (int64_t o = 0; o < problem.out_channels; ++o) {
      const int64_t group = o / group_out;
      const double* column = total + o % group_out;
      if (bias) bias[o] = T(column[(taps * problem.channels + group) * padded_out]);
      for (int64_t c = 0; weight && c < group_in; ++c)
        for (int64_t tap = 0; tap < taps; ++tap)
          *weight++ = T(column[(tap * problem.channels + group * group_in + c) * padded_out]);
    }
  }

  const Problem& problem;
  const bool in_place;
  const int64_t group_in, group_out, padded_out;
  const bool gathers, differentiates, sums;
  const int64_t tile_count, sum_size, segments;
  const int threads;
  const int64_t pitch;
  Buffer<T> weights;  // [kernel tap][output channel][input channel of its group]
  Buffer<T> sources{0}, sinks{0};
  std::vector<Block> blocks;
  std::vector<Piece> pieces;
  int64_t total_lanes = 0;
  std::vector<Scratch> scratch;
};

}  // namespace equidyn::EQUIDYN_ISA
