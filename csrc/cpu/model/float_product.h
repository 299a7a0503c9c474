// A few rows times one panel, in float32.
#pragma once

#include "cpu/model/matrix.h"

namespace tokenrace::model {

// The weights to fetch while a product runs: it moves on by `stride` for each line that it reads.
struct Lookahead {
  uintptr_t address;
  int64_t stride;

  template <int kBytes>
  TOKENRACE_INLINE void advance() {
    for (int line = 0; line < divide_up(kBytes, kLineBytes); ++line) {
      prefetch(address);
      address += kBytes < kLineBytes ? stride * kBytes / kLineBytes : stride;
    }
  }
};

template <class Element>
struct FloatProduct {
  using Slice = FloatSlice<Element>;
  static constexpr int kMostRows = kLanes == 16 ? 12 : 6;  // two registers each

  // One row's part of a slice.
  struct Inputs {
    float x[Slice::kInputs];

    TOKENRACE_INLINE void set(const float* from, int64_t count) {
      for (int i = 0; i < Slice::kInputs; i += kLanes) store(x + i, load_some(from + i, count - i));
    }
  };

  // Each output is one chain of multiply-adds in the order of its inputs, for any kRows.
  template <int kRows>
  static void multiply(const Slice* slice, int64_t slices, const Inputs* inputs, Lookahead ahead,
                       Floats (*results)[2]) {
    Floats sums[kRows][2] = {};
    for (const Slice* end = slice + slices; slice < end; ++slice, inputs += kRows) {
#pragma GCC unroll 2
      for (int k = 0; k < Slice::kInputs; ++k) {
        ahead.advance<sizeof(Line<Element>)>();
        const Floats low = slice->lines[k].vector(0), high = slice->lines[k].vector(1);
        TOKENRACE_UNROLL
        for (int row = 0; row < kRows; ++row) {
          const Floats x = splat(inputs[row].x[k]);
          sums[row][0] = multiply_add(x, low, sums[row][0]);
          sums[row][1] = multiply_add(x, high, sums[row][1]);
        }
      }
    }
    TOKENRACE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      results[row][0] = sums[row][0], results[row][1] = sums[row][1];
    }
  }
};

}  // namespace tokenrace::model
