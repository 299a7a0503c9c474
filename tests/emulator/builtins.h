// Stands in for what NVRTC has built in, so that a C++ compiler builds csrc/sampler/cuda unchanged.
// It has only what the kernel may use, so anything else fails to compile.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>

#define __global__
#define __device__
#define __shared__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline

// Turns the kernel's `extern uint4 name[]` into the declaration of a pointer to an array.
#define dynamic_shared_memory (*emulated_shared_memory)

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

struct dim3 {
  unsigned x, y;
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

struct Site {
  const char* file;
  int line;
};

void barrier(Site site);
// Waits for the warp, and returns what each of its lanes brought.
const uint64_t* exchange(unsigned mask, uint64_t value, Site site);
void fail(const char* cause);
// Returns null, or why a GPU would have refused the launch or hung.
const char* launch(dim3 grid, unsigned threads, size_t shared_bytes,
                   const std::function<void()>& thread);

inline int lane() { return threadIdx.x % 32; }

template <class To, class From>
To bits_of(From from) {
  To to{};
  std::memcpy(&to, &from, sizeof to < sizeof from ? sizeof to : sizeof from);
  return to;
}

template <class Value>
Value shuffle(unsigned mask, Value value, int source, Site site) {
  return bits_of<Value>(exchange(mask, bits_of<uint64_t>(value), site)[source % 32]);
}

inline uint32_t ballot(unsigned mask, bool vote, Site site) {
  const uint64_t* votes = exchange(mask, vote, site);
  uint32_t bits = 0;
  for (int i = 0; i < 32; ++i) bits |= static_cast<uint32_t>(votes[i]) << i;
  return bits;
}

inline int lane_below(int distance) { return lane() >= distance ? lane() - distance : lane(); }

}  // namespace emulator

#define EMULATOR_HERE (emulator::Site{__FILE__, __LINE__})
#define __syncthreads() emulator::barrier(EMULATOR_HERE)
#define __syncwarp() __ballot_sync(0xFFFFFFFF, true)
#define __ballot_sync(mask, vote) emulator::ballot(mask, vote, EMULATOR_HERE)
#define __shfl_sync(mask, value, source) emulator::shuffle(mask, value, source, EMULATOR_HERE)
#define __shfl_xor_sync(mask, value, flip) __shfl_sync(mask, value, emulator::lane() ^ (flip))
#define __shfl_up_sync(mask, value, by) __shfl_sync(mask, value, emulator::lane_below(by))

// A thread runs alone until it waits, so these are atomic as they stand.
inline uint32_t atomicAdd(uint32_t* to, uint32_t value) { return (*to += value) - value; }
inline uint32_t atomicOr(uint32_t* to, uint32_t value) {
  const uint32_t old = *to;
  *to |= value;
  return old;
}

inline uint4 __ldg(const uint4* from) {
  if (reinterpret_cast<uintptr_t>(from) % 16 != 0) emulator::fail("a 128-bit load is misaligned");
  return *from;
}

inline float __ldcg(const float* from) { return *from; }
inline void __threadfence() {}

inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline uint32_t __float_as_uint(float x) { return emulator::bits_of<uint32_t>(x); }
inline float __uint_as_float(uint32_t bits) { return emulator::bits_of<float>(bits); }
inline unsigned long long __float2ull_rn(float x) {
  return static_cast<unsigned long long>(std::rint(x));
}

inline float half_to_float(uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  float magnitude = fraction == 0 ? INFINITY : NAN;
  if (exponent == 0) magnitude = fraction * 0x1p-24f;
  if (exponent > 0 && exponent < 31) magnitude = (1024.0f + fraction) * (1 << exponent) * 0x1p-25f;
  return bits >> 15 ? -magnitude : magnitude;
}
