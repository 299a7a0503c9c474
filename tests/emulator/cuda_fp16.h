// Stands in for CUDA's header.
#pragma once

#include <cmath>
#include <cstdint>

enum class __half : uint16_t {};

inline __half __ushort_as_half(uint16_t bits) { return static_cast<__half>(bits); }

inline float __half2float(__half half) {
  const int bits = static_cast<int>(half), exponent = bits >> 10 & 31, fraction = bits & 1023;
  float magnitude = fraction == 0 ? INFINITY : NAN;
  if (exponent == 0) magnitude = fraction * 0x1p-24f;
  if (exponent > 0 && exponent < 31) magnitude = (1024.0f + fraction) * (1 << exponent) * 0x1p-25f;
  return bits >> 15 ? -magnitude : magnitude;
}
