// A small matrix product whose sums have one fixed order.
#pragma once

#include "simd.h"

namespace equidyn::EQUIDYN_ISA {

// c (rows x columns) = a (rows x depth) times b (depth x columns), plus c if `add`.
// The rows of b and c are contiguous, and `columns` is a whole number of vectors.
template <class T>
struct Product {
  int64_t rows, columns, depth;
  const T* a;
  int64_t a_row, a_depth;
  const T* b;
  int64_t b_row;
  T* c;
  int64_t c_row;
  bool add;

  void run() const {
    constexpr bool roomy = vector_registers == 32;
    int64_t j = 0;
    if constexpr (roomy) {
      for (; j + 4 * W <= columns; j += 4 * W) panel<4, 4>(j);
      for (; j + 3 * W <= columns; j += 3 * W) panel<8, 3>(j);
    }
    for (; j + 2 * W <= columns; j += 2 * W) panel<roomy ? 8 : 4, 2>(j);
    for (; j < columns; j += W) panel<8, 1>(j);
  }

 private:
  static constexpr int W = full_lanes<T>;

  // Rows from i on, of N vectors of columns from j on, M rows at a time.
  template <int M, int N>
  EQUIDYN_LOOP void panel(int64_t j, int64_t i = 0) const {
    const auto [rows, columns, depth, a, a_row, a_depth, b, b_row, c, c_row, add] = *this;
    for (; i + M <= rows; i += M) {
      Vector<T> sum[M][N] = {};
      const T *left = a + i * a_row, *right = b + j;
      for (int64_t k = 0; k < depth; ++k, left += a_depth, right += b_row) {
        EQUIDYN_UNROLL
        for (int m = 0; m < M; ++m) {
          const auto factor = splat<W>(left[m * a_row]);
          EQUIDYN_UNROLL
          for (int n = 0; n < N; ++n) sum[m][n] = mul_add(factor, load<W>(right + n * W), sum[m][n]);
        }
      }
      EQUIDYN_UNROLL
      for (int m = 0; m < M; ++m) {
        EQUIDYN_UNROLL
        for (int n = 0; n < N; ++n) {
          T* to = c + (i + m) * c_row + j + n * W;
          store(to, add ? load<W>(to) + sum[m][n] : sum[m][n]);
        }
      }
    }
    if constexpr (M > 1) panel<M / 2, N>(j, i);
  }
};

}  // namespace equidyn::EQUIDYN_ISA
