// Rounds numbers to bytes, for the products in integers.
#pragma once

#include <cmath>

#include "model/cpu/byte_dot.h"

namespace tokenrace::model {

// The largest magnitude of some numbers, or NaN if one is not finite.
template <int kCount>
TOKENRACE_INLINE float reach_of(const Floats (&x)[kCount]) {
  Ints most{};  // as integers, NaN lies above infinity
  for (const Floats each : x) most = (Ints)magnitude(each) > most ? (Ints)magnitude(each) : most;
  return at_least(splat(0x1.fffffep127f), (Floats)most) == (1u << kLanes) - 1
             ? largest_lane((Floats)most)
             : NAN;
}

// x / step to the nearest integer, for a result within 127 of 0. Ties go to even.
TOKENRACE_INLINE Ints steps_of(Floats x, float step) {
  if (!(step >= 0x1p-126f)) return Ints{};
  constexpr float kRounder = 0x1.8p23f;
  return (Ints)(x * (1 / step) + kRounder) - (Ints)splat(kRounder);
}

// Some of a row's inputs, as multiples of a step of their own. So an outlier coarsens only its
// neighbours.
template <int kCount>
struct ByteInputs {
  int8_t x[kCount];
  float step, sum;
  int32_t start;  // of a dot product: it cancels the weights' zero

  template <class Dot>
  TOKENRACE_APART void set(const float* from, int64_t count, int zero) {
    Floats parts[kCount / kLanes];
    for (int i = 0; i < kCount; i += kLanes) parts[i / kLanes] = load_some(from + i, count - i);
    const float own_step = reach_of(parts) / 127;
    Ints totals{};
    for (int i = 0; i < kCount; i += kLanes) {
      const Ints steps = steps_of(parts[i / kLanes], own_step);
      const LaneBytes bytes = bytes_of(steps);
      std::memcpy(x + i, &bytes, kLanes);
      totals += steps;
    }
    int32_t pairs[2] = {};  // of the first two inputs of each four, and of the last two
    for (int lane = 0; lane < kLanes; ++lane) pairs[lane / 2 % 2] += totals[lane];
    step = own_step, sum = own_step * (pairs[0] + pairs[1]);
    start = Dot::start_of(-zero * pairs[0], -zero * pairs[1]);
  }
};

}  // namespace tokenrace::model
