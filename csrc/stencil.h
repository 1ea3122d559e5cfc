// All the arithmetic of interpolation: which pixels a point reads, their weights, and the derivatives of
// those weights to any order. Compiled for the host and the device alike.
//
// `L` says how many points are handled at once: `OneLane` below, or a SIMD vector on the CPU. The code is
// therefore free of branches on data. It must be compiled without contraction into fused multiply-adds: on
// a kink, the last bit of a coordinate decides which of the two slopes is returned.
#pragma once

#include <math.h>

#include "problem.h"

#ifdef __CUDA_ARCH__
#define EQUIDYN_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__)
#define EQUIDYN_UNROLL
#else
#define EQUIDYN_UNROLL _Pragma("GCC unroll 8")
#endif

namespace equidyn {

template <class T>
struct OneLane {
  using Scalar = T;
  using Real = T;
  using Int = int32_t;
  static EQUIDYN_INLINE Real all(T x) { return x; }
  static EQUIDYN_INLINE Real floor(Real x) { return ::floor(x); }
  static EQUIDYN_INLINE Real round(Real x) { return ::rint(x); }
  static EQUIDYN_INLINE Real fma(Real a, Real b, Real c) { return ::fma(a, b, c); }
  static EQUIDYN_INLINE Int to_int(Real x) { return static_cast<Int>(x); }
};

// NaN goes to `low`, so the result is always safe to convert to an integer.
template <class Real>
EQUIDYN_INLINE Real clamp(Real x, Real low, Real high) {
  x = x > low ? x : low;
  return x < high ? x : high;
}

template <class T>
EQUIDYN_INLINE T pixels_per_unit(int size, const Sampling& s) {
  return s.normalised ? (s.align_corners ? T(size) - 1 : T(size)) / 2 : T(1);
}

// A coordinate counted in pixels, before any padding. `scale` is `pixels_per_unit`.
template <class L>
EQUIDYN_INLINE typename L::Real in_pixels(typename L::Real x, typename L::Real scale, const Sampling& s) {
  using T = typename L::Scalar;
  if (!s.normalised) return x;
  const auto shift = L::all(T(s.align_corners ? 0 : -0.5));
  // torch's CPU samplers round once here in 2D and twice in 3D. Doing the same puts the points of an
  // identity grid on the same side of their kinks.
  return s.dims == 2 ? L::fma(x + T(1), scale, shift) : (x + T(1)) * scale + shift;
}

// The place of a point along one axis, for an interpolation that reads K pixels.
template <class L, int K>
struct Place {
  typename L::Real fraction;  // position within the cell; NaN if the point has no value
  typename L::Real slope;     // d fraction / d coordinate
  typename L::Int pixel[K];   // below the axis' size; negative where zero is read instead
};

template <class L, int K>
EQUIDYN_INLINE Place<L, K> place(typename L::Real coordinate, int size, const Sampling& s) {
  using T = typename L::Scalar;
  using Real = typename L::Real;
  using Int = typename L::Int;
  const T n = T(size);
  const Real zero = L::all(0), huge = L::all(T(1e18));
  const bool reflects = s.padding == Padding::reflection, periodic = s.padding == Padding::periodic;
  const int mirrored = s.align_corners ? (size > 1 ? 2 * size - 2 : 1) : 2 * size;
  const int period = periodic ? size : mirrored;

  const Real nan_unless_finite = coordinate - coordinate;
  const Real poison =
      reflects || periodic ? nan_unless_finite : (coordinate == coordinate ? zero : coordinate);

  // A finite coordinate that wraps must not overflow. The others are clamped to the image further down.
  Real x = reflects || periodic ? clamp(coordinate, -huge, huge) : coordinate;
  const T scale = pixels_per_unit<T>(size, s);
  Real slope = L::all(scale);
  x = in_pixels<L>(x, slope, s);
  if (scale == 0) x = nan_unless_finite == zero ? x : L::all(-4);

  // As in torch, nearest and linear pad the coordinate, while cubic pads each pixel's index.
  if (K < 4 && reflects) {
    const T low = T(s.align_corners ? 0 : -0.5);
    x = x - low;
    slope = x < zero ? -slope : slope;
    x = x < zero ? -x : x;
    x = x - L::floor(x / T(period)) * T(period);
    const Real back = T(period) - x;
    slope = back < x ? -slope : slope;
    x = (back < x ? back : x) + low;
  }
  const bool wraps = periodic || (K == 4 && reflects);
  if (!wraps) {
    const T margin = K < 4 && s.padding != Padding::zeros ? 0 : 4;
    const Real low = L::all(-margin), high = L::all(n - 1 + margin);
    slope = x > low ? slope : zero;
    slope = x < high ? slope : zero;
    x = clamp(x, low, high);
  }

  Real cell = K == 1 ? L::round(x) : L::floor(x);
  Place<L, K> result;
  result.fraction = x - cell + poison;
  result.slope = slope + poison;
  if (wraps) cell = clamp(cell - L::floor(cell / T(period)) * T(period), zero, L::all(T(period)));

  const Int first = L::to_int(cell) - (K == 4 ? 1 : 0);
  // A point without a value reads nothing. Under zero padding, the clamp has already moved it outside.
  const Int origin = Int{};
  const Int dead = s.padding == Padding::zeros ? origin : L::to_int(poison == zero ? zero : L::all(-1));
  EQUIDYN_UNROLL
  for (int k = 0; k < K; ++k) {
    Int i = first + k;
    if (wraps) {
      i = i < 0 ? i + period : i;
      // The shortest period is 1 and the last pixel lies up to 2 beyond it.
      for (int turn = 0; turn < (K == 4 ? 3 : K); ++turn) i = i < period ? i : i - period;
      if (reflects) i = i < size ? i : (s.align_corners ? period : period - 1) - i;
    } else if (K == 4 && s.padding == Padding::border) {
      i = clamp(i, origin, origin + (size - 1));
    }
    result.pixel[k] = (i < size ? i : origin - 1) | dead;
  }
  return result;
}

// `place` with the same bits for less work, where a point is so far inside that the padding has no part in
// it.
template <class L, int K>
struct Interior {
  using T = typename L::Scalar;
  using Real = typename L::Real;
  Real scale, high;

  Interior() = default;
  EQUIDYN_INLINE Interior(int size, const Sampling& s)
      : scale(L::all(pixels_per_unit<T>(size, s))), high(L::all(T(size - 1 - K / 4))) {}

  EQUIDYN_INLINE Real position(Real coordinate, const Sampling& s) const {
    const Real x = in_pixels<L>(coordinate, scale, s);
    // Reflection rounds a coordinate even where it does not reflect it.
    return K < 4 && s.padding == Padding::reflection && !s.align_corners ? (x + T(0.5)) - T(0.5) : x;
  }

  EQUIDYN_INLINE auto holds(Real x) const { return (x > T(K / 4)) & (x < high); }

  EQUIDYN_INLINE Place<L, K> place(Real x) const {
    const Real cell = K == 1 ? L::round(x) : L::floor(x);
    Place<L, K> result;
    result.fraction = x - cell, result.slope = scale;
    EQUIDYN_UNROLL
    for (int k = 0; k < K; ++k) result.pixel[k] = L::to_int(cell) + (k - K / 4);
    return result;
  }
};

// A point's K^D taps are numbered with the last axis fastest. The same numbering serves the derivatives
// d^alpha, whose order along each axis is below K, since the weights are polynomials of degree K - 1.
template <class L, int D, int K>
struct Stencil {
  using T = typename L::Scalar;
  using Real = typename L::Real;
  static constexpr int taps = D == 2 ? K * K : K * K * K;

  static EQUIDYN_INLINE constexpr int stride(int axis) {
    return axis == D - 1 ? 1 : axis == D - 2 ? K : K * K;
  }
  static EQUIDYN_INLINE constexpr int digit(int tap, int axis) { return tap / stride(axis) % K; }

  Real basis[D][K][K];  // [axis][order of the derivative][pixel]

  EQUIDYN_INLINE void set_axis(int axis, Real t, Real slope, T a) {
    auto& b = basis[axis];
    if constexpr (K == 1) {
      b[0][0] = T(1) + (t - t);
    } else if constexpr (K == 2) {
      b[0][0] = T(1) - t, b[0][1] = t;
      b[1][0] = -slope, b[1][1] = slope;
    } else {
      // Keys' cubic convolution kernel (1981), as coefficients of 1, t, t^2, t^3.
      const T c[4][4] = {{0, a, -2 * a, a}, {1, 0, -a - 3, a + 2}, {0, -a, 2 * a + 3, -a - 2}, {0, 0, a, -a}};
      EQUIDYN_UNROLL
      for (int k = 0; k < 4; ++k) {
        b[0][k] = ((c[k][3] * t + c[k][2]) * t + c[k][1]) * t + c[k][0];
        b[1][k] = ((3 * c[k][3] * t + 2 * c[k][2]) * t + c[k][1]) * slope;
        b[2][k] = (6 * c[k][3] * t + 2 * c[k][2]) * (slope * slope);
        b[3][k] = 6 * c[k][3] * (slope * slope * slope);
      }
    }
  }

  // The weight of each tap in D^order (mask * interpolation). `point(i, axis)` is a component of the point
  // for i = 0 and of direction i after that; axis D is the mask.
  template <class Point>
  EQUIDYN_INLINE void weights(int order, bool masked, const Point& point, Real (&weight)[taps]) const {
    if (order == 0) {
      Real lead[K];
      EQUIDYN_UNROLL
      for (int k = 0; k < K; ++k) lead[k] = masked ? basis[0][0][k] * point(0, D) : basis[0][0][k];
      EQUIDYN_UNROLL
      for (int tap = 0; tap < taps; ++tap) {
        weight[tap] = lead[digit(tap, 0)] * basis[1][0][digit(tap, 1)];
        if constexpr (D == 3) weight[tap] = weight[tap] * basis[2][0][digit(tap, 2)];
      }
      return;
    }
    Real by_mask[taps];
    expand(order, masked, point, weight, by_mask);
    change_basis<false>(weight);
  }

  // The gradient of sum(product * weights) by the D coordinates and the mask. Overwrites `product`.
  template <class Point>
  EQUIDYN_INLINE void gradient(int order, bool masked, const Point& point, Real (&product)[taps],
                               Real (&result)[D + 1]) const {
    change_basis<true>(product);
    EQUIDYN_UNROLL
    for (int axis = 0; axis <= D; ++axis) result[axis] = L::all(0);
    if (order == 0) {
      if constexpr (K > 1) {
        EQUIDYN_UNROLL
        for (int axis = 0; axis < D; ++axis)
          result[axis] = masked ? product[stride(axis)] * point(0, D) : product[stride(axis)];
      }
      result[D] = product[0];
      return;
    }
    Real whole[taps], by_mask[taps];
    expand(order, masked, point, whole, by_mask);
    EQUIDYN_UNROLL
    for (int alpha = 0; alpha < taps; ++alpha) {
      EQUIDYN_UNROLL
      for (int axis = 0; axis < D; ++axis)
        if (digit(alpha, axis) < K - 1) result[axis] += whole[alpha] * product[alpha + stride(axis)];
      if (masked) result[D] += by_mask[alpha] * product[alpha];
    }
  }

 private:
  // Writes D^order (mask * f)[directions] as sum(whole[alpha] * d^alpha f); `by_mask` is d whole / d mask.
  template <class Point>
  static EQUIDYN_INLINE void expand(int order, bool masked, const Point& point, Real (&whole)[taps],
                                    Real (&by_mask)[taps]) {
    EQUIDYN_UNROLL
    for (int alpha = 0; alpha < taps; ++alpha) whole[alpha] = by_mask[alpha] = L::all(0);
    by_mask[0] = L::all(1);
    whole[0] = masked ? point(0, D) : L::all(1);
    for (int i = 1; i <= order; ++i) {
      Real direction[D + 1];
      EQUIDYN_UNROLL
      for (int axis = 0; axis <= D; ++axis) direction[axis] = axis < D || masked ? point(i, axis) : L::all(0);
      EQUIDYN_UNROLL
      for (int alpha = taps - 1; alpha >= 0; --alpha) {
        Real next = masked ? direction[D] * by_mask[alpha] : L::all(0), next_by_mask = L::all(0);
        EQUIDYN_UNROLL
        for (int axis = 0; axis < D; ++axis) {
          if (digit(alpha, axis) == 0) continue;
          next += direction[axis] * whole[alpha - stride(axis)];
          if (masked) next_by_mask += direction[axis] * by_mask[alpha - stride(axis)];
        }
        whole[alpha] = next, by_mask[alpha] = next_by_mask;
      }
    }
  }

  // From coefficients of derivatives to weights of taps or, transposed, from values at taps to derivatives.
  template <bool Transposed>
  EQUIDYN_INLINE void change_basis(Real (&values)[taps]) const {
    EQUIDYN_UNROLL
    for (int axis = 0; axis < D; ++axis) {
      const int step = stride(axis);
      EQUIDYN_UNROLL
      for (int line = 0; line < taps / K; ++line) {
        const int first = line / step * step * K + line % step;
        Real old[K];
        EQUIDYN_UNROLL
        for (int k = 0; k < K; ++k) old[k] = values[first + k * step];
        EQUIDYN_UNROLL
        for (int j = 0; j < K; ++j) {
          Real sum = old[0] * (Transposed ? basis[axis][j][0] : basis[axis][0][j]);
          EQUIDYN_UNROLL
          for (int k = 1; k < K; ++k) sum += old[k] * (Transposed ? basis[axis][j][k] : basis[axis][k][j]);
          values[first + j * step] = sum;
        }
      }
    }
  }
};

// Along `axis`, the pixel that kernel tap `tap` reads for output 0, before its offset.
EQUIDYN_INLINE int64_t tap_origin(const Window& window, int dims, int64_t tap, int axis) {
  for (int later = dims - 1; later > axis; --later) tap /= window.kernel[later];
  return tap % window.kernel[axis] * window.dilation[axis] - window.padding[axis];
}

template <int D, int K>
struct Shape {
  static constexpr int dims = D, width = K;
};

// Calls `f(Shape<dims, width>{})`, turning the two run-time numbers into constants.
template <class F>
inline void with_shape(const Sampling& s, F&& f) {
  if (s.dims == 2)
    return s.width == 1 ? f(Shape<2, 1>{}) : s.width == 2 ? f(Shape<2, 2>{}) : f(Shape<2, 4>{});
  return s.width == 1 ? f(Shape<3, 1>{}) : s.width == 2 ? f(Shape<3, 2>{}) : f(Shape<3, 4>{});
}

}  // namespace equidyn
