// Vectors as wide as this translation unit's instruction set, on the vector extensions of GCC and Clang.
#pragma once

#include <cstring>
#include <utility>

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#include "../stencil.h"

// A hot loop: kept out of line, it gets the registers to itself and its own row in a profile.
#define EQUIDYN_LOOP __attribute__((noinline))

namespace equidyn::EQUIDYN_ISA {

#if defined(__AVX512F__)
constexpr int vector_bytes = 64, vector_registers = 32;
#elif defined(__AVX2__)
constexpr int vector_bytes = 32, vector_registers = 16;
#else
constexpr int vector_bytes = 16, vector_registers = 16;
#endif

template <class T>
constexpr int full_lanes = vector_bytes / sizeof(T);

template <class T, int V>
struct VectorType {
  typedef T type __attribute__((vector_size(V * sizeof(T))));
  typedef T unaligned __attribute__((vector_size(V * sizeof(T)), aligned(sizeof(T))));
};
template <class T, int V = full_lanes<T>>
using Vector = typename VectorType<T, V>::type;

template <int V, class T>
EQUIDYN_INLINE Vector<T, V> load(const T* from) {
  return *reinterpret_cast<const typename VectorType<T, V>::unaligned*>(from);
}

template <class T, class Vec>
EQUIDYN_INLINE void store(T* to, Vec value) {
  *reinterpret_cast<typename VectorType<T, sizeof(Vec) / sizeof(T)>::unaligned*>(to) = value;
}

template <int V, class T>
EQUIDYN_INLINE Vector<T, V> splat(T x) {
  return x - Vector<T, V>{};
}

// a * b + c, fused where the instruction set can. Contraction is off, so every fused operation is explicit.
template <class Vec>
EQUIDYN_INLINE Vec mul_add(Vec a, Vec b, Vec c) {
  [[maybe_unused]] constexpr bool single = sizeof(a[0]) == 4;
#if defined(__AVX512F__)
  if constexpr (sizeof(Vec) == 64 && single) return _mm512_fmadd_ps(a, b, c);
  if constexpr (sizeof(Vec) == 64 && !single) return _mm512_fmadd_pd(a, b, c);
#endif
#if defined(__FMA__)
  if constexpr (sizeof(Vec) == 32 && single) return _mm256_fmadd_ps(a, b, c);
  if constexpr (sizeof(Vec) == 32 && !single) return _mm256_fmadd_pd(a, b, c);
  if constexpr (sizeof(Vec) == 16 && single) return _mm_fmadd_ps(a, b, c);
  if constexpr (sizeof(Vec) == 16 && !single) return _mm_fmadd_pd(a, b, c);
#endif
  return a * b + c;
}

// The lanes of stencil.h: one full vector of points.
template <class T>
struct FullLanes {
  static constexpr int count = full_lanes<T>;
  using Scalar = T;
  using Real = Vector<T>;
  using Int = Vector<int32_t, count>;

  static EQUIDYN_INLINE Real all(T x) { return splat<count>(x); }
  static EQUIDYN_INLINE Real floor(Real x) { return to_whole<true>(x); }
  static EQUIDYN_INLINE Real round(Real x) { return to_whole<false>(x); }
  static EQUIDYN_INLINE Int to_int(Real x) { return __builtin_convertvector(x, Int); }

  static EQUIDYN_INLINE Real fma(Real a, Real b, Real c) {
#if defined(__FMA__)
    return mul_add(a, b, c);
#else
    for (int i = 0; i < count; ++i) c[i] = OneLane<T>::fma(a[i], b[i], c[i]);
    return c;
#endif
  }

  template <bool Down>
  static EQUIDYN_INLINE Real to_whole(Real x) {
#if defined(__AVX2__)
    constexpr int mode = (Down ? _MM_FROUND_TO_NEG_INF : _MM_FROUND_TO_NEAREST_INT) | _MM_FROUND_NO_EXC;
#endif
#if defined(__AVX512F__)
    if constexpr (sizeof(T) == 4) return _mm512_maskz_roundscale_ps(0xffff, x, mode);
    else return _mm512_maskz_roundscale_pd(0xff, x, mode);
#elif defined(__AVX2__)
    if constexpr (sizeof(T) == 4) return _mm256_round_ps(x, mode);
    else return _mm256_round_pd(x, mode);
#else
    for (int i = 0; i < count; ++i) x[i] = Down ? OneLane<T>::floor(x[i]) : OneLane<T>::round(x[i]);
    return x;
#endif
  }
};

// The lanes I of `a` followed by `b`.
template <int... I, class Vec>
EQUIDYN_INLINE Vec shuffle(Vec a, Vec b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, I...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){I...});
#endif
}

// The even (or odd) runs of S lanes of `a`, interleaved with those of `b`.
template <int S, bool Odd, class Vec, int... I>
EQUIDYN_INLINE Vec interleave(Vec a, Vec b, std::integer_sequence<int, I...>) {
  constexpr int V = sizeof...(I);
  return shuffle<((I & S ? V + I - S : I) + (Odd ? S : 0))...>(a, b);
}

// The vectors of four lanes at(0), at(4), at(8), ..., as many as fill a vector.
template <class T, class At>
EQUIDYN_INLINE Vector<T> join_quads(const At& at) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) {
    __m512 joined = _mm512_maskz_broadcast_f32x4(0xffff, at(0));
    joined = _mm512_mask_broadcast_f32x4(joined, 0x00f0, at(4));
    joined = _mm512_mask_broadcast_f32x4(joined, 0x0f00, at(8));
    return _mm512_mask_broadcast_f32x4(joined, 0xf000, at(12));
  } else {
    return _mm512_mask_broadcast_f64x4(_mm512_maskz_broadcast_f64x4(0xff, at(0)), 0xf0, at(4));
  }
#else
#if defined(__AVX2__)
  if constexpr (sizeof(T) == 4) return _mm256_insertf128_ps(_mm256_castps128_ps256(at(0)), at(4), 1);
  else
#endif
    return at(0);
#endif
}

// Within each four lanes: lanes First and First + 2 of `a`, then those of `b`.
template <int First, class Vec, int... I>
EQUIDYN_INLINE Vec alternate_in_quads(Vec a, Vec b, std::integer_sequence<int, I...>) {
  return shuffle<(I % 4 / 2 * int(sizeof...(I)) + I / 4 * 4 + I % 2 * 2 + First)...>(a, b);
}

// Elements First, First + N, ... of the N vectors at `from`, for N of 2 or 3.
template <int N, int First, class T, int... I>
EQUIDYN_INLINE Vector<T> every_nth(const T* from, std::integer_sequence<int, I...>) {
  constexpr int W = sizeof...(I);
  if constexpr (N == 2 && sizeof(T) == 4 && W == 8) {
    // Moving single lanes between the halves of such a vector is slow, and moving pairs is not.
    const auto pairs = Vector<double, W / 2>(
        alternate_in_quads<First>(load<W>(from), load<W>(from + W), std::integer_sequence<int, I...>{}));
    return Vector<T>(shuffle<0, 2, 1, 3>(pairs, pairs));
  } else if constexpr (N == 2) {
    return shuffle<(2 * I + First)...>(load<W>(from), load<W>(from + W));
  } else {
    // W is no multiple of 3, so each lane holds a wanted element in just one of the vectors.
    const auto two = shuffle<((W + I) % 3 == First ? W + I : I)...>(load<W>(from), load<W>(from + W));
    const auto all = shuffle<((2 * W + I) % 3 == First ? W + I : I)...>(two, load<W>(from + 2 * W));
    return shuffle<((3 * I + First) % W)...>(all, all);
  }
}

// Transposes each V x V square of the rows.
template <int V, int S = 1, class Vec>
EQUIDYN_INLINE void transpose(Vec (&rows)[V]) {
  if constexpr (S < V) {
    constexpr auto lanes = std::make_integer_sequence<int, sizeof(Vec) / sizeof(rows[0][0])>{};
#pragma GCC unroll 16
    for (int i = 0; i < V; ++i) {
      if (i & S) continue;
      const Vec a = rows[i], b = rows[i + S];
      rows[i] = interleave<S, false>(a, b, lanes), rows[i + S] = interleave<S, true>(a, b, lanes);
    }
    transpose<V, 2 * S>(rows);
  }
}

// Lane i of the result is the sum of the lanes of rows[i]. Overwrites `rows`.
template <int V, int S = 1, class Vec>
EQUIDYN_INLINE Vec row_sums(Vec (&rows)[V]) {
  if constexpr (S < V) {
    constexpr auto lanes = std::make_integer_sequence<int, V>{};
#pragma GCC unroll 16
    for (int i = 0; i < V; i += 2 * S)
      rows[i] = interleave<S, false>(rows[i], rows[i + S], lanes) +
                interleave<S, true>(rows[i], rows[i + S], lanes);
    return row_sums<V, 2 * S>(rows);
  } else {
    return rows[0];
  }
}

// Bit i says whether lane i of a vector of integers is negative.
template <class Vec>
EQUIDYN_INLINE uint64_t negative_lanes(Vec x) {
  [[maybe_unused]] constexpr bool narrow = sizeof(x[0]) == 4;
#if defined(__AVX512F__)
  if constexpr (sizeof(Vec) == 64 && narrow) return _mm512_movepi32_mask(__m512i(x));
  if constexpr (sizeof(Vec) == 64 && !narrow) return _mm512_movepi64_mask(__m512i(x));
#endif
#if defined(__AVX2__)
  if constexpr (sizeof(Vec) == 32 && narrow) return _mm256_movemask_ps(__m256(x));
  if constexpr (sizeof(Vec) == 32 && !narrow) return _mm256_movemask_pd(__m256d(x));
#endif
#if defined(__SSE2__)
  if constexpr (sizeof(Vec) == 16 && narrow) return _mm_movemask_ps(__m128(x));
#endif
  uint64_t bits = 0;
  for (size_t i = 0; i < sizeof(Vec) / sizeof(x[0]); ++i) bits |= uint64_t(x[i] < 0) << i;
  return bits;
}

template <int N>
using Constant = std::integral_constant<int, N>;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

}  // namespace equidyn::EQUIDYN_ISA
