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

// The even (or odd) runs of S lanes of `a`, interleaved with those of `b`.
template <int S, bool Odd, class Vec, int... I>
EQUIDYN_INLINE Vec interleave(Vec a, Vec b, std::integer_sequence<int, I...>) {
  constexpr int V = sizeof...(I);
#if defined(__clang__)
  return __builtin_shufflevector(a, b, ((I & S ? V + I - S : I) + (Odd ? S : 0))...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){((I & S ? V + I - S : I) + (Odd ? S : 0))...});
#endif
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

// Writes first + i for each lane i of `flags` that is not negative, and returns how many. May write a whole
// vector.
EQUIDYN_INLINE int list_lanes(int32_t* list, int32_t first, Vector<int32_t> flags) {
#if defined(__AVX512F__)
  const __mmask16 kept = _mm512_cmpge_epi32_mask(__m512i(flags), __m512i{});
  const Vector<int32_t> lanes{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  store(list, Vector<int32_t>(_mm512_maskz_compress_epi32(kept, __m512i(lanes + first))));
  return __builtin_popcount(kept);
#else
  int count = 0;
  for (int i = 0; i < full_lanes<int32_t>; ++i) list[count] = first + i, count += flags[i] >= 0;
  return count;
#endif
}

template <int N>
using Constant = std::integral_constant<int, N>;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

}  // namespace equidyn::EQUIDYN_ISA
