// Vector helpers. A row's last few numbers go through the same instructions as all the others.
#pragma once

#include <algorithm>
#include <type_traits>

#include "common/vector.h"

#define TOKENRACE_UNROLL _Pragma("GCC unroll 16")

namespace tokenrace::model {

constexpr int kLineBytes = 64;
constexpr float kLog2E = 1.44269504f;

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Up to `count` numbers, which may be 0 or less, and then zeros.
TOKENRACE_INLINE Floats load_some(const float* from, int64_t count) {
  if (count >= kLanes) return load(from);
  Floats x{};
  if (count > 0) std::memcpy(&x, from, count * sizeof(float));
  return x;
}

TOKENRACE_INLINE void store_some(float* to, Floats x, int64_t count) {
  if (count >= kLanes) return store(to, x);
  if (count > 0) std::memcpy(to, &x, count * sizeof(float));
}

// With `adds`, x joins what is there.
TOKENRACE_INLINE void write_some(float* to, Floats x, int64_t count, bool adds) {
  store_some(to, adds ? x + load_some(to, count) : x, count);
}

TOKENRACE_INLINE Floats magnitude(Floats x) { return (Floats)((Ints)x & 0x7FFFFFFF); }

// Into the second-level cache, which has room for more loads in flight than the first.
TOKENRACE_INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

TOKENRACE_INLINE void prefetch_near(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address));
}

// Calls visit with `count`, from 1 to kMost, as a constant. Sums can then stay in registers.
template <int kMost, class Visit>
TOKENRACE_INLINE void with_constant(int64_t count, const Visit& visit) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_constant<kMost - 1>(count, visit);
  }
  visit(std::integral_constant<int, kMost>());
}

}  // namespace tokenrace::model
