// Vectors of the width that this build targets. All that names an instruction set is in this file.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define TOKENRACE_INLINE inline __attribute__((always_inline))

namespace tokenrace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));  // also a comparison's -1 or 0
using Unsigneds = uint32_t __attribute__((vector_size(4 * kLanes)));
using Longs = uint64_t __attribute__((vector_size(4 * kLanes)));  // half as many lanes

// The bits of a 16-bit float.
enum class Float16 : uint16_t {};
enum class Bfloat16 : uint16_t {};

template <class Value>
TOKENRACE_INLINE Value load_as(const void* from) {
  Value value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

TOKENRACE_INLINE Floats load(const float* from) { return load_as<Floats>(from); }
TOKENRACE_INLINE void store(float* to, Floats x) { std::memcpy(to, &x, sizeof x); }
TOKENRACE_INLINE Floats splat(float x) { return x - Floats{}; }
TOKENRACE_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

// 0, 1, 2, ...
TOKENRACE_INLINE Ints lane_numbers() {
  constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load_as<Ints>(numbers);
}

// at_least(a, b) has bit i set where a[i] >= b[i]. LowProduct multiplies each lane's low 32 bits.
#if defined(__AVX512F__)

// The masked forms, since GCC 12 warns of an uninitialised value inside the plain ones.
TOKENRACE_INLINE Floats load(const Float16* from) {
  return _mm512_maskz_cvtph_ps(0xFFFF, load_as<__m256i>(from));
}
TOKENRACE_INLINE Floats load(const Bfloat16* from) {
  return (Floats)((Unsigneds)_mm512_maskz_cvtepu16_epi32(0xFFFF, load_as<__m256i>(from)) << 16);
}
TOKENRACE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return _mm512_fmadd_ps(a, b, c);
}
TOKENRACE_INLINE uint32_t at_least(Floats a, Floats b) {
  return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ);
}
struct LowProduct {
  TOKENRACE_INLINE Longs operator()(Longs a, uint32_t b) const {
    return (Longs)_mm512_maskz_mul_epu32(0xFF, (__m512i)a, _mm512_set1_epi64(b));
  }
};

#elif defined(__AVX2__)

TOKENRACE_INLINE Floats load(const Float16* from) {
  return _mm256_cvtph_ps(load_as<__m128i>(from));
}
TOKENRACE_INLINE Floats load(const Bfloat16* from) {
  return (Floats)((Unsigneds)_mm256_cvtepu16_epi32(load_as<__m128i>(from)) << 16);
}
TOKENRACE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return _mm256_fmadd_ps(a, b, c);
}
TOKENRACE_INLINE uint32_t at_least(Floats a, Floats b) {
  return _mm256_movemask_ps((Floats)(a >= b));
}
struct LowProduct {
  TOKENRACE_INLINE Longs operator()(Longs a, uint32_t b) const {
    return (Longs)_mm256_mul_epu32((__m256i)a, _mm256_set1_epi64x(b));
  }
};

#else

TOKENRACE_INLINE Unsigneds widen(const void* from) {
  using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector(load_as<Shorts>(from), Unsigneds);
}
TOKENRACE_INLINE Floats load(const Float16* from) {
  const Unsigneds bits = widen(from);
  const Ints magnitude = (Ints)(bits & 0x7FFF);
  const Ints normal = (magnitude << 13) + ((127 - 15) << 23);
  const Ints subnormal = (Ints)(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  const Ints finite = magnitude < 0x0400 ? subnormal : normal;
  const Ints value = magnitude < 0x7C00 ? finite : normal | 0x7F800000;
  return (Floats)((Unsigneds)value | (bits & 0x8000) << 16);
}
TOKENRACE_INLINE Floats load(const Bfloat16* from) { return (Floats)(widen(from) << 16); }
TOKENRACE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
TOKENRACE_INLINE uint32_t at_least(Floats a, Floats b) {
  const Ints bits = (a >= b) & Ints{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
}
struct LowProduct {
  TOKENRACE_INLINE Longs operator()(Longs a, uint32_t b) const { return (a & 0xFFFFFFFF) * b; }
};

#endif

// Lanes kFirst, kFirst + 2, ... of a, then of b.
template <int kFirst, int... kLane>
TOKENRACE_INLINE Floats alternate(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (2 * kLane + kFirst)...);
#else
  return __builtin_shuffle(a, b, Ints{(2 * kLane + kFirst)...});
#endif
}

// Lane i of the result is the largest lane of vectors[i]. Reducing kLanes vectors together takes
// two shuffles each, where one alone takes log2(kLanes).
template <int kCount = kLanes>
TOKENRACE_INLINE Floats largest_of_each(const Floats* vectors) {
  if constexpr (kCount == 1) {
    return *vectors;
  } else {
    const Floats a = largest_of_each<kCount / 2>(vectors);
    const Floats b = largest_of_each<kCount / 2>(vectors + kCount / 2);
    constexpr auto lanes = std::make_integer_sequence<int, kLanes>();
    return larger(alternate<0>(a, b, lanes), alternate<1>(a, b, lanes));
  }
}

TOKENRACE_INLINE float largest_lane(Floats x) {
  float largest = x[0];
  for (int lane = 1; lane < kLanes; ++lane) largest = x[lane] > largest ? x[lane] : largest;
  return largest;
}

template <class Total, class Vector>
TOKENRACE_INLINE Total sum_of_lanes(const Vector& x) {
  Total total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += x[lane];
  return total;
}

// 2^x for x <= 0, within 3e-7 of it and exactly 1 at 0. It stops falling at 2^-100, so that no
// subnormal slows a sum.
TOKENRACE_INLINE Floats exp2_nonpositive(Floats x) {
  x = larger(x, splat(-100.0f));
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const Floats rounded = x + kRounder;
  const Floats fraction = x - (rounded - kRounder);
  Floats power = splat(0.001326473f);
  for (float coefficient : {0.009671513f, 0.055507336f, 0.24022242f, 0.693147f, 1.0f}) {
    power = multiply_add(power, fraction, splat(coefficient));
  }
  return (Floats)((Unsigneds)power + ((Unsigneds)rounded << 23));
}

// Calls visit(i) for each set bit i, lowest first.
template <class Visit>
TOKENRACE_INLINE void for_each_bit(uint64_t bits, const Visit& visit) {
  for (; bits != 0; bits &= bits - 1) visit(__builtin_ctzll(bits));
}

}  // namespace tokenrace
