// Deformable convolution and its derivatives: the sampler's loops around a matrix product, one tile of
// points and one kernel tap at a time, so that the sampled columns never leave the cache.
#pragma once

#include <vector>

#include "filter_sums.h"
#include "sink.h"
#include "source.h"

namespace equidyn::EQUIDYN_ISA {

// Where the weight group or the offset group of a channel ends, whichever is first.
inline int64_t end_of_piece(const Problem& problem, int64_t channel) {
  return std::min(round_up(channel + 1, problem.channels / problem.weight_groups),
                  round_up(channel + 1, problem.channels / problem.offset_groups));
}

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
        pitch(plane_pitch(problem.voxels, threads)),
        filters(problem.output.data || problem.grad_input || differentiates ? problem.out_channels * group_in
                                                                            : 0),
        tap_by_tap(filter_outweighs_samples()),
        sums(problem, threads),
        weights(tap_by_tap ? 0 : filters * problem.kernel_taps) {
    cut_into_pieces();
    if (weights.data) read_weights(weights.data, {0, problem.kernel_taps});

    const int64_t size = std::min<int64_t>(threads, problem.batch) * total_room * pitch;
    if ((gathers || differentiates) && !in_place) sources = Buffer<T>(size);
    if (problem.grad_input && (!in_place || problem.grad_input_storage != Storage::working))
      sinks = Buffer<T>(size);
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
    Buffer<T> weights;            // of the current tap, if they are read tap by tap

    explicit Scratch(const Convolution& c)
        : tile(c.problem),
          sampled(c.group_in * tile_points),
          pulled(c.group_in * tile_points),
          output(c.problem.out_channels * tile_points),
          cotangent(c.problem.out_channels * tile_points),
          origin(3 * tile_points),
          weights(c.tap_by_tap ? c.filters : 0) {}
  };

  double work() const {
    return double(problem.batch) * problem.points * problem.kernel_taps * ceil_div(problem.channels, W) *
           (4 + group_out);
  }

  // A copy of the whole filter would then be most of the memory, and few tiles would use it.
  bool filter_outweighs_samples() const {
    const int64_t samples = problem.batch * problem.points * problem.channels;
    return filters * problem.kernel_taps * sizeof(T) > (1 << 20) && 2 * threads < problem.kernel_taps &&
           2 * samples * element_bytes(problem, problem.input.storage) < filters * int64_t(sizeof(T));
  }

  // Into [kernel tap][output channel][input channel of its group].
  void read_weights(T* to, Range taps) const {
    constexpr int64_t at_once = 512;  // filters, which stay in the cache from one tap to the next
    with_elements<T>(problem.weight, problem.weight_storage, [&](const auto* weight) {
      for (int64_t i = 0; i < filters; i += at_once)
        for (int64_t tap = taps.begin; tap < taps.end; ++tap)
          read_strided(to + (tap - taps.begin) * filters + i, weight + i * problem.kernel_taps + tap,
                       problem.kernel_taps, std::min(at_once, filters - i));
    });
  }

  void cut_into_pieces() {
    const int64_t shared = problem.channels / problem.offset_groups;
    for (int64_t first = 0, end; first < problem.channels; first = end) {
      end = end_of_piece(problem, first);
      const size_t first_block = blocks.size();
      for (int64_t c = first; c < end; c += blocks.back().channels) {
        const int lanes = lanes_for<T>(end - c);
        blocks.push_back({c, int(std::min<int64_t>(lanes, end - c)), in_place ? 1 : lanes, total_room});
        total_room += blocks.back().room();
      }
      pieces.push_back({first, end - first, first / group_in, first / shared, first_block, blocks.size(),
                        first % shared == 0, end % shared == 0});
    }
  }

  T* planes(const Buffer<T>& buffer, const Task& task) const {
    return buffer.data ? buffer.data + task.slot * total_room * pitch : nullptr;
  }
  Source<T> source(const Task& task) const { return {problem, task.image, planes(sources, task), pitch}; }

  void work_on(const Task& task) const {
    const int64_t segments = sums.segments_per_image();
    const Source<T> from = source(task);
    const Part part = task.part;
    Sink<T> sink(problem, task.image, part.slab(problem.voxels),
                 slab_buffer(planes(sinks, task), total_room, part.index, part.longest_slab(problem.voxels)));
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
      if (tap_by_tap) read_weights(s.weights.data, {tap, tap + 1});
      for (const Piece& piece : pieces) {
        const int64_t site = piece.offset_group * problem.kernel_taps + tap;
        if (piece.opens) {
          read_positions(s, n, site, tap);
          scatters = problem.grad_input && sink.may_receive(tile);
          if (own || scatters)
            tile.read_mask_and_directions(problem, n, site), tile.locate(problem, in_place);
          sink.begin_tile();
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
        tile.write(problem.output, n, o, s.output.data + o * tile_points);
  }

  const T* weights_of(const Scratch& s, const Piece& piece, int64_t tap) const {
    return (tap_by_tap ? s.weights.data : weights.data + tap * filters) +
           piece.weight_group * group_out * group_in + piece.first % group_in;
  }

  T* outputs_of(const Piece& piece, const Buffer<T>& rows) const {
    return rows.data + piece.weight_group * group_out * tile_points;
  }

  // Reads a piece from the image, and takes the cotangent back to the points and the input.
  void sample(const Scratch& s, const Piece& piece, int64_t tap, const Source<T>* from, Sink<T>* sink) const {
    Tile<T>& tile = *s.tile;
    const bool pulls = sink || (from && differentiates);
    if (pulls)
      matmul<T>({piece.channels, tile.padded(), group_out}, {weights_of(s, piece, tap), 1, group_in},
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
      matmul<T>({group_out, tile.padded(), piece.channels}, {weights_of(s, piece, tap), group_in},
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
      tile.read(s.cotangent.data + o * tile_points, problem.cotangent, n, o);
  }

  void begin_output(const Scratch& s) const {
    for (int64_t o = 0; o < problem.out_channels; ++o)
      std::fill_n(s.output.data + o * tile_points, tile_points,
                  problem.bias ? read_element<T>(problem.bias, problem.bias_storage, o) : T(0));
  }

  void write_point_gradients(Tile<T>& tile, int64_t n, int64_t site) const {
    const int dims = problem.sampling.dims;
    tile.differentiate(problem);
    if (problem.grad_coordinates.data)
      for (int axis = 0; axis < dims; ++axis)
        tile.write(problem.grad_coordinates, n, site * dims + axis, tile.gradient[axis]);
    if (problem.grad_mask.data) tile.write(problem.grad_mask, n, site, tile.gradient[dims]);
  }

  const Problem& problem;
  const bool in_place;
  const int64_t group_in, group_out;
  const bool gathers, differentiates;
  const int64_t tile_count;
  const int threads;
  const int64_t pitch;
  const int64_t filters;  // weights to a tap, if any are used
  const bool tap_by_tap;
  FilterSums<T> sums;
  Buffer<T> weights;
  Buffer<T> sources{0}, sinks{0};
  std::vector<Block> blocks;
  std::vector<Piece> pieces;
  int64_t total_room = 0;
  std::vector<Scratch> scratch;
};

}  // namespace equidyn::EQUIDYN_ISA
