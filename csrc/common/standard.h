// The little of the standard library that the sampler uses. NVRTC has no headers, but knows the
// mathematical functions.
#pragma once

#ifdef __CUDACC_RTC__
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long long;
using uint64_t = unsigned long long;
#define INT32_MAX 0x7FFFFFFF
#define FLT_MAX 0x1.FFFFFEp127f
#define INFINITY __uint_as_float(0x7F800000)

__device__ __forceinline__ float half_to_float(uint16_t bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}
#else
#include <cfloat>
#include <cmath>
#include <cstdint>
#endif
