// Deformable convolution and its derivatives: the sampler's loops around a matrix product, one tile of
// points and one kernel tap at a time, so that the sampled columns never leave the cache.
#pragma once

#include <vector>

#include "filter_sums.h"

namespace equidyn::EQUIDYN_ISA {

template <class T>
class Convolution {
 public:
  Convolution(const Problem& problem, int most_threads)
      : problem(problem),
        in_place(used_in_place(problem)),
        group_in(problem.channels / problem.weight_groups),
        group_out(problem.out_channels / problem.weight_groups),
        gathers(problem.output.data || problem.grad_weight),
        differentiates(problem.grad_coordinates.data || problem.grad_mask.data),
        tile_count(ceil_div(problem.points, tile_points)),
        threads(useful_threads(most_threads, work())),
        pitch(plane_pitch(problem, threads)),
        sums(problem, threads),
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

  void run() {
    const auto prepare = [&](const Task& task) {
      if (!sources.data) return;
      for (const Block& block : blocks) source(task).pack_part(block, task.part);
    };
    for (int64_t first = 0; first < problem.batch; first += sums.images_per_wave()) {
      const int64_t images = std::min(sums.images_per_wave(), problem.batch - first);
      schedule(first, images, 1, threads, prepare, [&](const Task& task) { work_on(task); });
      sums.end_wave(images);
    }
    sums.write_gradients();
  }

 private:
  static constexpr int W = full_lanes<T>;
  using Segment = typename FilterSums<T>::Segment;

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
    Buffer<T> origin;             // [axis][point]: output position times stride

    explicit Scratch(const Convolution& c)
        : tile(c.problem),
          sampled(c.group_in * tile_points),
          pulled(c.group_in * tile_points),
          output(c.problem.out_channels * tile_points),
          cotangent(c.problem.out_channels * tile_points),
          origin(3 * tile_points) {}
  };

  double work() const {
    return double(problem.batch) * problem.points * problem.kernel_taps * ceil_div(problem.channels, W) *
           (4 + group_out);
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

  void work_on(const Task& task) const {
    const int64_t segments = sums.segments_per_image();
    const Source<T> from = source(task);
    Sink<T> sink(problem, task.image, planes(sinks, task), pitch, task.part);
    if (problem.grad_input)
      for (const Block& block : blocks) sink.clear(block);
    for (int64_t segment = 0; segment < segments; ++segment) {
      const bool own = segment >= task.part.begin(segments) && segment < task.part.end(segments);
      if (!own && !problem.grad_input) continue;
      const Segment sum = own ? sums.open(task, segment) : Segment{};
      for (int64_t i = tile_count * segment / segments; i < tile_count * (segment + 1) / segments; ++i)
        work_on_tile(scratch[task.thread], task.image, i, own, from, sink, sum);
    }
    if (problem.grad_input)
      for (const Block& block : blocks) sink.finish(block);
  }

  // Another thread's tile (`own` is false) is visited only for what it adds to this thread's slab.
  void work_on_tile(const Scratch& s, int64_t n, int64_t index, bool own, const Source<T>& from,
                    Sink<T>& sink, Segment sum) const {
    Tile<T>& tile = *s.tile;
    tile.start(problem, index);
    find_origins(s);
    bool has_cotangent = own && problem.cotangent.data;
    if (has_cotangent) read_cotangent(s, n);
    if (own) sums.begin_tile(sum, s.cotangent.data, tile.count);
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

  T* outputs_of(const Piece& piece, const Buffer<T>& rows) const {
    return rows.data + piece.weight_group * group_out * tile_points;
  }

  // Reads a piece from the image, and takes the cotangent back to the points and the input.
  void sample(const Scratch& s, const Piece& piece, int64_t tap, const Source<T>* from,
              const Sink<T>* sink) const {
    Tile<T>& tile = *s.tile;
    const bool pulls = sink || (from && differentiates);
    if (pulls)
      matmul<T>({piece.channels, tile.padded(), group_out}, {weights_of(piece, tap), 1, group_in},
                {outputs_of(piece, s.cotangent), tile_points}, {s.pulled.data, tile_points}, false);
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
  void use_samples(const Scratch& s, const Piece& piece, int64_t tap, Segment sum) const {
    const Tile<T>& tile = *s.tile;
    if (problem.output.data)
      matmul<T>({group_out, tile.padded(), piece.channels}, {weights_of(piece, tap), group_in},
                {s.sampled.data, tile_points}, {outputs_of(piece, s.output), tile_points}, true);
    sums.add(sum, tap, piece.first, piece.channels, s.sampled.data, tile.count);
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

  const Problem& problem;
  const bool in_place;
  const int64_t group_in, group_out;
  const bool gathers, differentiates;
  const int64_t tile_count;
  const int threads;
  const int64_t pitch;
  FilterSums<T> sums;
  Buffer<T> weights;  // [kernel tap][output channel][input channel of its group]
  Buffer<T> sources{0}, sinks{0};
  std::vector<Block> blocks;
  std::vector<Piece> pieces;
  int64_t total_lanes = 0;
  std::vector<Scratch> scratch;
};

}  // namespace equidyn::EQUIDYN_ISA
