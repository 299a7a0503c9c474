// A few rows times one int8 panel. A slice is summed in integers, and the slices in float32.
#pragma once

#include "model/cpu/byte_dot.h"
#include "model/cpu/float_product.h"

namespace tokenrace::model {

template <class Dot>
struct Int8Product : VectorProduct {
  using Slice = Int8Slice;
  static constexpr int kMostRows = Dot::kMostRows;

  // One row's part of a slice. It has its own step, so an outlier coarsens only its neighbours.
  struct Inputs {
    int8_t x[Slice::kInputs];
    float step;
    int32_t start;  // of a sum: it cancels the weights' offset

    TOKENRACE_INLINE void set(const float* from, int64_t count) {
      Floats parts[Slice::kInputs / kLanes];
      for (int i = 0; i < Slice::kInputs; i += kLanes) {
        parts[i / kLanes] = load_some(from + i, count - i);
      }
      step = reach_of(parts) / 127;
      Ints total{};
      for (int i = 0; i < Slice::kInputs; i += kLanes) {
        const Ints steps = steps_of(parts[i / kLanes], step);
        const auto bytes = __builtin_convertvector(steps, LaneBytes);
        std::memcpy(x + i, &bytes, kLanes);
        total += steps;
      }
      start = Dot::kKeepsOffset ? -Slice::kZero * sum_of_lanes<int32_t>(total) : 0;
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
      for (int quad = 0; quad < kPlanes; ++quad) {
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
