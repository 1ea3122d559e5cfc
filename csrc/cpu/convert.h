// simd.h's `load` and `store` for half-precision tensors: storage.h's conversions, a vector at a time.
#pragma once

#include "../storage.h"
#include "simd.h"

namespace equidyn::EQUIDYN_ISA {

template <int V>
using HalfBits = Vector<uint16_t, V>;

template <int V>
EQUIDYN_INLINE Vector<float, V> widen_lanes(HalfBits<V> bits, BFloat16) {
  return Vector<float, V>(__builtin_convertvector(bits, Vector<uint32_t, V>) << 16);
}

template <int V>
EQUIDYN_INLINE Vector<float, V> widen_lanes(HalfBits<V> bits, Half) {
#if defined(__AVX512F__)
  if constexpr (V == 16) return _mm512_maskz_cvtph_ps(0xffff, __m256i(bits));
#endif
#if defined(__F16C__)
  if constexpr (V == 8) return _mm256_cvtph_ps(__m128i(bits));
  if constexpr (V == 4) return _mm_cvtph_ps(__m128i{same_bits<long long>(bits), 0});
#endif
  Vector<float, V> wide{};
  for (int i = 0; i < V; ++i) wide[i] = widen(Half{bits[i]});
  return wide;
}

template <int V>
EQUIDYN_INLINE HalfBits<V> round_lanes(Vector<float, V> x, BFloat16) {
  using Bits = Vector<uint32_t, V>;
  return __builtin_convertvector(x == x ? round_off(Bits(x), 16) : Bits{} + bfloat16_nan, HalfBits<V>);
}

template <int V>
EQUIDYN_INLINE HalfBits<V> round_lanes(Vector<float, V> x, Half) {
#if defined(__AVX512F__)
  if constexpr (V == 16) return HalfBits<V>(_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
#endif
#if defined(__F16C__)
  if constexpr (V == 8) return HalfBits<V>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
  if constexpr (V == 4) return same_bits<HalfBits<V>>(_mm_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)[0]);
#endif
  HalfBits<V> bits{};
  for (int i = 0; i < V; ++i) {
    Half half;
    assign(half, x[i]);
    bits[i] = half.bits;
  }
  return bits;
}

// V elements of any type, as the type that they are computed in.
template <int V, class E>
EQUIDYN_INLINE auto load_wide(const E* from) {
  if constexpr (sizeof(E) == 2) return widen_lanes<V>(load<V>(&from->bits), E{});
  else return load<V>(from);
}

template <class E, class Vec>
EQUIDYN_INLINE void store_rounded(E* to, Vec value) {
  if constexpr (sizeof(E) == 2) store(&to->bits, round_lanes<sizeof(Vec) / sizeof(float)>(value, E{}));
  else store(to, value);
}

template <class T, class E>
EQUIDYN_INLINE void copy_wide(T* __restrict to, const E* __restrict from, int64_t count) {
  constexpr int W = full_lanes<T>;
  const int64_t whole = count / W * W;
  for (int64_t i = 0; i < whole; i += W) store(to + i, load_wide<W>(from + i));
  for (int64_t i = whole; i < count; ++i) to[i] = widen(from[i]);
}

template <class T, class E>
EQUIDYN_INLINE void copy_rounded(E* __restrict to, const T* __restrict from, int64_t count) {
  constexpr int W = full_lanes<T>;
  const int64_t whole = count / W * W;
  for (int64_t i = 0; i < whole; i += W) store_rounded(to + i, load<W>(from + i));
  for (int64_t i = whole; i < count; ++i) assign(to[i], from[i]);
}

}  // namespace equidyn::EQUIDYN_ISA
