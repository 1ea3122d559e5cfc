// A small matrix product whose sums have one fixed order.
#pragma once

#include "simd.h"

namespace equidyn::EQUIDYN_ISA {

template <class T>
struct Matrix {
  T* data;
  int64_t row, column = 1;  // strides
};

struct ProductShape {
  int64_t rows, columns, depth;
};

// The rows from i on, M at a time, of the N vectors of columns from j on.
template <int M, int N, class T>
EQUIDYN_LOOP void multiply_panel(ProductShape shape, Matrix<const T> a, Matrix<const T> b, Matrix<T> c,
                                 bool add, int64_t j, int64_t i = 0) {
  constexpr int W = full_lanes<T>;
  for (; i + M <= shape.rows; i += M) {
    Vector<T> sum[M][N] = {};
    const T *left = a.data + i * a.row, *right = b.data + j;
    for (int64_t k = 0; k < shape.depth; ++k, left += a.column, right += b.row) {
      EQUIDYN_UNROLL
      for (int m = 0; m < M; ++m) {
        const auto factor = splat<W>(left[m * a.row]);
        EQUIDYN_UNROLL
        for (int n = 0; n < N; ++n) sum[m][n] = mul_add(factor, load<W>(right + n * W), sum[m][n]);
      }
    }
    EQUIDYN_UNROLL
    for (int m = 0; m < M; ++m) {
      EQUIDYN_UNROLL
      for (int n = 0; n < N; ++n) {
        T* to = c.data + (i + m) * c.row + j + n * W;
        store(to, add ? load<W>(to) + sum[m][n] : sum[m][n]);
      }
    }
  }
  if constexpr (M > 1)
    if (i < shape.rows) multiply_panel<M / 2, N>(shape, a, b, c, add, j, i);
}

// c (rows x columns) = a (rows x depth) times b (depth x columns), plus c if `add`.
// The rows of b and c are contiguous, and `columns` is a whole number of vectors.
template <class T>
EQUIDYN_INLINE void matmul(ProductShape shape, Matrix<const T> a, Matrix<const T> b, Matrix<T> c, bool add) {
  constexpr int W = full_lanes<T>;
  constexpr bool roomy = vector_registers == 32;
  int64_t j = 0;
  if constexpr (roomy) {
    for (; j + 4 * W <= shape.columns; j += 4 * W) multiply_panel<4, 4>(shape, a, b, c, add, j);
    for (; j + 3 * W <= shape.columns; j += 3 * W) multiply_panel<8, 3>(shape, a, b, c, add, j);
  }
  for (; j + 2 * W <= shape.columns; j += 2 * W) multiply_panel<roomy ? 8 : 4, 2>(shape, a, b, c, add, j);
  for (; j < shape.columns; j += W) multiply_panel<8, 1>(shape, a, b, c, add, j);
}

}  // namespace equidyn::EQUIDYN_ISA
