// A few rows times one int8 panel. A slice is summed in integers, and the slices in float32.
#pragma once

#include "model/cpu/float_product.h"

namespace tokenrace::model {

template <class Dot>
struct Int8Product : VectorProduct {
  using Slice = Int8Slice;
  static constexpr int kMostRows = kLanes == 16 ? 6 : 4;

  // One row's part of a slice.
  struct Inputs : ByteInputs<Slice::kInputs> {
    TOKENRACE_INLINE void set(const float* from, int64_t count) {
      ByteInputs::set<Dot>(from, count, Dot::kKeepsZero * Slice::kZero);
    }
  };

  template <int kRows>
  static void multiply(Slice slice, int64_t slices, const Inputs* inputs, Lookahead ahead,
                       const Floats (*start)[2], Floats (*results)[2]) {
    Floats sums[kRows][2] = {};
    if (start) copy_sums<kRows>(start, sums);
    for (; slices > 0; --slices, slice.advance(), ahead.advance(), inputs += kRows) {
      Ints dots[kRows][2];
      TOKENRACE_UNROLL
      for (int row = 0; row < kRows; ++row)
        dots[row][0] = dots[row][1] = Ints{} + inputs[row].start;
      auto parts = slice.parts;
      TOKENRACE_UNROLL
      for (int quad = 0; quad < Slice::kPlanes; ++quad) {
        const Slice::Part& part = parts.take();
        ahead.fetch(part);
        const Dot low(load_as<Ints>(part[0]));
        const Dot high(load_as<Ints>(part[kLanes]));
        TOKENRACE_UNROLL
        for (int row = 0; row < kRows; ++row) {
          const Ints x = Ints{} + load_as<int32_t>(inputs[row].x + 4 * quad);
          dots[row][0] = settled(low.add_to(dots[row][0], x));
          dots[row][1] = settled(high.add_to(dots[row][1], x));
        }
      }
      ahead.fetch(*slice.steps);
      TOKENRACE_UNROLL
      for (int i = 0; i < 2 * kRows; ++i) {
        const int row = i / 2, half = i % 2;
        const Floats step = slice.steps->vector(half) * inputs[row].step;
        const Floats dot = __builtin_convertvector(dots[row][half], Floats);
        sums[row][half] = multiply_add(dot, step, sums[row][half]);
      }
    }
    copy_sums<kRows>(sums, results);
  }
};

}  // namespace tokenrace::model
