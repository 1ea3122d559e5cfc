// Reading and writing one element of a tensor, whatever it is stored as. Compiled for the host and the
// device alike. Widening is exact; narrowing rounds to nearest, with ties to even, as torch does.
#pragma once

#include <string.h>

#include "problem.h"

namespace equidyn {

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

constexpr uint16_t bfloat16_nan = 0x7fc0;

EQUIDYN_INLINE int64_t element_bytes(const Problem& problem, Storage storage) {
  return storage != Storage::working ? 2 : problem.is_double ? 8 : 4;
}

template <class To, class From>
EQUIDYN_INLINE To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

EQUIDYN_INLINE float widen(float x) { return x; }
EQUIDYN_INLINE double widen(double x) { return x; }
EQUIDYN_INLINE float widen(BFloat16 x) { return same_bits<float>(uint32_t(x.bits) << 16); }

EQUIDYN_INLINE float widen(Half x) {
#ifdef __CUDA_ARCH__
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
#else
  // The exponent's bias goes from 15 to 127, and its largest value from 31 to 255.
  const uint32_t magnitude = x.bits & 0x7fff, rebias = magnitude >= 0x7c00 ? 255 - 31 : 127 - 15;
  const uint32_t subnormal = same_bits<uint32_t>(float(int32_t(magnitude)) * (1.0f / (1 << 24)));
  const uint32_t wide = magnitude < 0x400 ? subnormal : (magnitude << 13) + (rebias << 23);
  return same_bits<float>(wide | uint32_t(x.bits & 0x8000) << 16);
#endif
}

// bits / 2^dropped, rounded. A carry out of the significand correctly raises the exponent.
template <class Bits>
EQUIDYN_INLINE Bits round_off(Bits bits, int dropped) {
  return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

EQUIDYN_INLINE void assign(float& to, float x) { to = x; }
EQUIDYN_INLINE void assign(double& to, double x) { to = x; }

EQUIDYN_INLINE void assign(BFloat16& to, float x) {
  to.bits = x == x ? uint16_t(round_off(same_bits<uint32_t>(x), 16)) : bfloat16_nan;
}

EQUIDYN_INLINE void assign(Half& to, float x) {
#ifdef __CUDA_ARCH__
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"(x));
#else
  const uint32_t bits = same_bits<uint32_t>(x), magnitude = bits & 0x7fffffff;
  const float size = same_bits<float>(magnitude);
  // Beside 0.5, floats are 2^-24 apart, like the subnormal halves. So the addition rounds as they need.
  const uint32_t subnormal = same_bits<uint32_t>(size + 0.5f) - same_bits<uint32_t>(0.5f);
  const uint32_t normal = round_off(magnitude - ((127 - 15) << 23), 13);
  const uint32_t finite = size < 1.0f / (1 << 14) ? subnormal : normal;
  to.bits = uint16_t((size < 65536 ? finite : x == x ? 0x7c00 : 0x7e00) | (bits >> 16 & 0x8000));
#endif
}

// data[offset] as T, the type that the problem is computed in.
template <class T>
EQUIDYN_INLINE T read_element(const void* data, Storage storage, int64_t offset) {
  if constexpr (sizeof(T) == 4) {
    if (storage == Storage::half) return widen(static_cast<const Half*>(data)[offset]);
    if (storage == Storage::bfloat16) return widen(static_cast<const BFloat16*>(data)[offset]);
  }
  return static_cast<const T*>(data)[offset];
}

template <class T>
EQUIDYN_INLINE void write_element(void* data, Storage storage, int64_t offset, T value) {
  if constexpr (sizeof(T) == 4) {
    if (storage == Storage::half) return assign(static_cast<Half*>(data)[offset], value);
    if (storage == Storage::bfloat16) return assign(static_cast<BFloat16*>(data)[offset], value);
  }
  static_cast<T*>(data)[offset] = value;
}

// Calls f with `data` as a pointer to its elements: T*, Half* or BFloat16*. For the host.
template <class T, class F>
inline __attribute__((always_inline)) void with_elements(void* data, Storage storage, F&& f) {
  if constexpr (sizeof(T) == 4) {
    if (storage == Storage::half) return f(static_cast<Half*>(data));
    if (storage == Storage::bfloat16) return f(static_cast<BFloat16*>(data));
  }
  f(static_cast<T*>(data));
}

}  // namespace equidyn
