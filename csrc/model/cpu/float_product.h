// A few rows times one panel, in float32.
#pragma once

#include "model/cpu/matrix.h"

namespace tokenrace::model {

// The weights to fetch while a product runs: `distance` bytes past each part that it reads.
struct Lookahead {
  int64_t distance, loss;  // the distance shrinks by `loss` with each slice

  // AVX-512 multiplies 6 rows or more faster if the weights are in the first-level cache.
  template <bool kIsNear = kLanes == 16, class Part>
  TOKENRACE_INLINE void fetch(const Part& part) const {
    for (size_t offset = 0; offset < sizeof part; offset += kLineBytes) {
      const uintptr_t address = reinterpret_cast<uintptr_t>(&part) + distance + offset;
      kIsNear ? prefetch_near(address) : prefetch(address);
    }
  }
  void advance() { distance -= loss; }
};

// A product in vector registers takes rows one by one, and has nothing to set up.
struct VectorProduct {
  static constexpr int kRowsTogether = 1;
  static constexpr bool kTakesAnyRows = false;  // and not a constant number of them
  static constexpr int64_t kBlockBytes = kLanes == 16 ? 512 << 10 : 256 << 10;
  struct Registers {
    explicit Registers(int64_t) {}
  };

  template <int kRows>
  static TOKENRACE_INLINE void copy_sums(const Floats (*from)[2], Floats (*to)[2]) {
    TOKENRACE_UNROLL
    for (int row = 0; row < kRows; ++row) to[row][0] = from[row][0], to[row][1] = from[row][1];
  }
};

template <class Element>
struct FloatProduct : VectorProduct {
  using Slice = FloatSlice<Element>;
  static constexpr int kMostRows = kLanes == 16 ? 12 : 6;  // two registers each

  // One row's part of a slice.
  struct Inputs {
    float x[Slice::kInputs];

    TOKENRACE_INLINE void set(const float* from, int64_t count) {
      for (int i = 0; i < Slice::kInputs; i += kLanes) store(x + i, load_some(from + i, count - i));
    }
  };

  // Each output is one chain of multiply-adds in the order of its inputs, for any kRows. It
  // goes on from `start`, unless that is null.
  template <int kRows>
  static void multiply(Slice slice, int64_t slices, const Inputs* inputs, Lookahead ahead,
                       const Floats (*start)[2], Floats (*results)[2]) {
    Floats sums[kRows][2] = {};
    if (start) copy_sums<kRows>(start, sums);
    for (; slices > 0; --slices, slice.advance(), ahead.advance(), inputs += kRows) {
      auto parts = slice.parts;
#pragma GCC unroll 2
      for (int k = 0; k < Slice::kInputs; ++k) {
        const Line<Element>& line = parts.take();
        ahead.fetch(line);
        const Floats low = line.vector(0), high = line.vector(1);
        TOKENRACE_UNROLL
        for (int row = 0; row < kRows; ++row) {
          const Floats x = splat(inputs[row].x[k]);
          sums[row][0] = multiply_add(x, low, sums[row][0]);
          sums[row][1] = multiply_add(x, high, sums[row][1]);
        }
      }
    }
    copy_sums<kRows>(sums, results);
  }
};

}  // namespace tokenrace::model
