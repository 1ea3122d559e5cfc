// The tile transforms of Winograd's convolution: result = matrix * tile * matrix^T, for each channel.
// Compiled once for each instruction set, like kernels.cpp.
#include "runtime.h"
#include "simd.h"

namespace equidyn::EQUIDYN_ISA {

// The M x N matrix times a line of N pixels, for the channels from c on, V at a time.
template <int M, int N, int V, class T>
EQUIDYN_INLINE void transform_line(const T* matrix, const T* from, int64_t from_step, T* to, int64_t to_step,
                                   int64_t channels, int64_t c = 0) {
  for (; c + V <= channels; c += V) {
    Vector<T, V> sums[M] = {};
    EQUIDYN_UNROLL
    for (int n = 0; n < N; ++n) {
      const auto pixel = load<V>(from + n * from_step + c);
      EQUIDYN_UNROLL
      for (int m = 0; m < M; ++m) sums[m] = mul_add(splat<V>(matrix[m * N + n]), pixel, sums[m]);
    }
    EQUIDYN_UNROLL
    for (int m = 0; m < M; ++m) store(to + m * to_step + c, sums[m]);
  }
  if constexpr (V > 1) transform_line<M, N, 1>(matrix, from, from_step, to, to_step, channels, c);
}

// Along x and then along y, through a buffer that stays in the first cache.
template <int M, int N, class T>
EQUIDYN_LOOP void transform_tile(const TileTransform problem, int64_t row, int64_t column) {
  constexpr int W = full_lanes<T>;
  constexpr int64_t block = 512 / sizeof(T), step = block + 64 / sizeof(T);
  const Tiles &source = problem.source, &result = problem.result;
  const T* matrix = static_cast<const T*>(problem.matrix);
  const T* from = static_cast<const T*>(source.data) + row * source.row + column * source.column;
  T* to = static_cast<T*>(result.data) + row * result.row + column * result.column;
  alignas(64) T half[M * N * step];
  for (int64_t c = 0; c < problem.channels; c += block) {
    const int64_t channels = c + block < problem.channels ? block : problem.channels - c;
    for (int y = 0; y < N; ++y)
      transform_line<M, N, W>(matrix, from + y * source.y + c, source.x, half + y * step, N * step, channels);
    for (int x = 0; x < M; ++x)
      transform_line<M, N, W>(matrix, half + x * N * step, step, to + x * result.x + c, result.y, channels);
  }
}

template <class T>
void transform_in(const TileTransform& problem, int threads) {
  const auto one_tile = problem.source.side == 4   ? transform_tile<6, 4, T>
                        : problem.result.side == 4 ? transform_tile<4, 6, T>
                                                   : transform_tile<6, 6, T>;
  parallel(threads, [&](int thread) {
    for (int64_t row = problem.rows * thread / threads; row < problem.rows * (thread + 1) / threads; ++row)
      for (int64_t column = 0; column < problem.columns; ++column) one_tile(problem, row, column);
  });
}

void transform(const TileTransform& problem, int threads) {
  problem.is_double ? transform_in<double>(problem, threads) : transform_in<float>(problem, threads);
}

}  // namespace equidyn::EQUIDYN_ISA
