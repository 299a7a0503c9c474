// Vector helpers. A row's last few numbers go through the same instructions as all the others.
#pragma once

#include <algorithm>
#include <cmath>
#include <type_traits>

#include "common/vector.h"

#define TOKENRACE_UNROLL _Pragma("GCC unroll 16")
// Compiled once, and not in each of its many callers.
#define TOKENRACE_APART __attribute__((noinline))

namespace tokenrace::model {

constexpr int kLineBytes = 64;
constexpr float kLog2E = 1.44269504f;

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Half of an E8M0 number: 2 to the power of this, less 128.
enum class PowerOfTwo : uint8_t {};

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

// To the nearest, with ties to even. What is too large becomes infinite, and a NaN stays one.
template <class Element>
TOKENRACE_INLINE Element rounded(float x) {
  [[maybe_unused]] const auto bits = load_as<uint32_t>(&x);
  if constexpr (std::is_same_v<Element, float>) {
    return x;
  } else if constexpr (std::is_same_v<Element, Bfloat16>) {
    return Bfloat16(x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
  } else {
#ifdef __F16C__
    return Float16(_cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT));
#else
    const uint32_t sign = bits >> 16 & 0x8000, rest = bits & 0x7FFFFFFF;
    const float size = std::abs(x), aligned = size + 0.5f;  // its last bit is a subnormal's
    if (!(size < 65520)) return Float16(sign | (x != x ? 0x7E00 : 0x7C00));
    if (size < 0x1p-14f) return Float16(sign | (load_as<uint32_t>(&aligned) & 0x7FF));
    return Float16(sign | (((rest + 0xFFF + (rest >> 13 & 1)) >> 13) - ((127 - 15) << 10)));
#endif
  }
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
