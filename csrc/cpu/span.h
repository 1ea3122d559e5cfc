// Which slices of the image, along its first axis, a coordinate can reach. Much cheaper than its stencil.
#pragma once

#include "../stencil.h"

namespace equidyn::EQUIDYN_ISA {

template <class Int>
struct Spans {
  Int low, high;  // inclusive
};
using Span = Spans<int32_t>;

// Finds a span that holds every slice read by a point whose first coordinate is in [least, most].
template <class L>
class SpanFinder {
  using T = typename L::Scalar;
  using Real = typename L::Real;
  using Int = typename L::Int;

 public:
  explicit SpanFinder(const Sampling& s)
      : s(s),
        scale(L::all(pixels_per_unit<T>(s.size[0], s))),
        far(L::all(2 * T(s.size[0]) + 4)),
        last(Int{} + (s.size[0] - 1)),
        // Reflection may round a coordinate into the next cell.
        margin(Int{} + (s.width == 4 || s.padding == Padding::reflection ? 1 : 0)) {}

  EQUIDYN_INLINE Spans<Int> operator()(Real least, Real most) const {
    const Int first{};
    Int low = cell(least) - margin, high = cell(most) + (1 + margin);
    if (s.padding == Padding::periodic) {
      const Int wraps = low | (last - high);
      low = wraps < 0 ? first : low, high = wraps < 0 ? last : high;
    } else if (s.padding == Padding::reflection) {
      const Int mirrored_low = last - 1 - (high - last), mirrored_high = 1 - low;
      low = mirrored_low < low ? mirrored_low : low, high = mirrored_high > high ? mirrored_high : high;
    } else if (s.padding == Padding::border) {
      high = high < 1 ? first + 1 : high;  // A point that is moved onto the first slice reads the second too.
    }
    return {clamp(low, first, last), clamp(high, first, last)};
  }

 private:
  EQUIDYN_INLINE Int cell(Real coordinate) const {
    return L::to_int(L::floor(clamp(in_pixels<L>(coordinate, scale, s), far * T(-0.5), far)));
  }

  const Sampling s;
  const Real scale, far;
  const Int last, margin;
};

}  // namespace equidyn::EQUIDYN_ISA
