// Vectors of the width that this build targets. Only this and byte_dot.h name instructions.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define TOKENRACE_INLINE inline __attribute__((always_inline))
#define TOKENRACE_INLINE_LAMBDA __attribute__((always_inline))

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
using Doubles = double __attribute__((vector_size(4 * kLanes)));  // likewise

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

// 0, 1, 2, ...
TOKENRACE_INLINE Ints lane_numbers() {
  constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load_as<Ints>(numbers);
}

// at_least(a, b) has bit i set where a[i] >= b[i]. LowProduct multiplies each lane's low 32 bits.
// larger and smaller name their instruction, since GCC blends where an operand is a constant.
// pick(bits, i, a, b) has a where the i-th group of kLanes bits has one set, and b elsewhere.
// sum_of_halves adds in float64. GCC's own conversion would pass through the stack, and stall.
#if defined(__AVX512F__)

// The masked forms, since GCC 12 warns of an uninitialised value inside the plain ones.
TOKENRACE_INLINE Floats load(const Float16* from) {
  return _mm512_maskz_cvtph_ps(0xFFFF, load_as<__m256i>(from));
}
TOKENRACE_INLINE Floats load(const Bfloat16* from) {
  return (Floats)((Unsigneds)_mm512_maskz_cvtepu16_epi32(0xFFFF, load_as<__m256i>(from)) << 16);
}
TOKENRACE_INLINE Floats larger(Floats a, Floats b) { return _mm512_maskz_max_ps(0xFFFF, a, b); }
TOKENRACE_INLINE Floats smaller(Floats a, Floats b) { return _mm512_maskz_min_ps(0xFFFF, a, b); }
TOKENRACE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return _mm512_fmadd_ps(a, b, c);
}
TOKENRACE_INLINE uint32_t at_least(Floats a, Floats b) {
  return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ);
}
TOKENRACE_INLINE Floats pick(uint64_t bits, int i, Floats a, Floats b) {
  return _mm512_mask_blend_ps(static_cast<__mmask16>(bits >> (i * kLanes)), b, a);
}
TOKENRACE_INLINE Doubles sum_of_halves(Floats x) {
  return _mm512_maskz_cvtps_pd(0xFF, _mm512_maskz_extractf32x8_ps(0xFF, x, 0)) +
         _mm512_maskz_cvtps_pd(0xFF, _mm512_maskz_extractf32x8_ps(0xFF, x, 1));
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
TOKENRACE_INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
TOKENRACE_INLINE Floats smaller(Floats a, Floats b) { return _mm256_min_ps(a, b); }
TOKENRACE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return _mm256_fmadd_ps(a, b, c);
}
TOKENRACE_INLINE uint32_t at_least(Floats a, Floats b) {
  return _mm256_movemask_ps((Floats)(a >= b));
}
TOKENRACE_INLINE Floats pick(uint64_t bits, int i, Floats a, Floats b) {
  const Unsigneds half = Unsigneds{} + static_cast<uint32_t>(bits >> (i / 4 * 32));
  return _mm256_blendv_ps(b, a, (Floats)(half << (31 - i % 4 * kLanes - lane_numbers())));
}
TOKENRACE_INLINE Doubles sum_of_halves(Floats x) {
  return _mm256_cvtps_pd(_mm256_castps256_ps128(x)) + _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1));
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
TOKENRACE_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
TOKENRACE_INLINE Floats smaller(Floats a, Floats b) { return a < b ? a : b; }
TOKENRACE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
TOKENRACE_INLINE uint32_t at_least(Floats a, Floats b) {
  const Ints bits = (a >= b) & Ints{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
}
TOKENRACE_INLINE Floats pick(uint64_t bits, int i, Floats a, Floats b) {
  const Unsigneds half = Unsigneds{} + static_cast<uint32_t>(bits >> (i / 8 * 32));
  return (half & Unsigneds{1, 2, 4, 8} << (i % 8 * kLanes)) == 0 ? b : a;
}
TOKENRACE_INLINE Doubles sum_of_halves(Floats x) {
  return Doubles{x[0], x[1]} + Doubles{x[2], x[3]};
}
struct LowProduct {
  TOKENRACE_INLINE Longs operator()(Longs a, uint32_t b) const { return (a & 0xFFFFFFFF) * b; }
};

#endif

TOKENRACE_INLINE float to_float(float x) { return x; }
TOKENRACE_INLINE float to_float(Bfloat16 x) {
  const uint32_t bits = static_cast<uint32_t>(x) << 16;
  return load_as<float>(&bits);
}
TOKENRACE_INLINE float to_float(Float16 x) {
  const Float16 lanes[kLanes] = {x};
  return load(lanes)[0];
}

// Where a lane of `alternate` comes from; b's lanes follow a's. A shuffle is cheapest if it stays
// within each four lanes, or else moves whole fours.
constexpr int source_of(int lane, int odd, bool by_fours) {
  if (by_fours) return (lane / 4 * 2 + odd) * 4 + lane % 4;
  return lane % 4 / 2 * kLanes + lane / 4 * 4 + lane % 2 * 2 + odd;
}

// The even or the odd parts of a, then of b.
template <int kOdd, bool kByFours, int... kLane>
TOKENRACE_INLINE Floats alternate(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, source_of(kLane, kOdd, kByFours)...);
#else
  return __builtin_shuffle(a, b, Ints{source_of(kLane, kOdd, kByFours)...});
#endif
}

template <bool kByFours>
TOKENRACE_INLINE Floats larger_of_pairs(Floats a, Floats b) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>();
  return larger(alternate<0, kByFours>(a, b, lanes), alternate<1, kByFours>(a, b, lanes));
}

// Lane i of the result is the largest lane of vector(i). Reducing kLanes vectors together takes
// two shuffles each, where one alone takes 2 log2(kLanes).
template <int kCount = kLanes, class Vector>
TOKENRACE_INLINE Floats largest_of_each(const Vector& vector, int first = 0) {
  if constexpr (kCount == 1) {
    return vector(first);
  } else {
    const Floats a = largest_of_each<kCount / 2>(vector, first);
    const Floats b = largest_of_each<kCount / 2>(vector, first + kCount / 2);
    return larger_of_pairs<(kCount > 4)>(a, b);
  }
}

TOKENRACE_INLINE float largest_lane(Floats x) {
  return largest_of_each([&](int) TOKENRACE_INLINE_LAMBDA { return x; })[0];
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

// A positive float's bits, read as a number, lie at most 0.09 below its logarithm.
TOKENRACE_INLINE Floats log2_at_most(Floats x) {
  return multiply_add(__builtin_convertvector((Ints)x, Floats), splat(0x1p-23f), splat(-127.0f));
}

// Calls visit(i) for each set bit i, lowest first.
template <class Visit>
TOKENRACE_INLINE void for_each_bit(uint64_t bits, const Visit& visit) {
  for (; bits != 0; bits &= bits - 1) visit(__builtin_ctzll(bits));
}

}  // namespace tokenrace
