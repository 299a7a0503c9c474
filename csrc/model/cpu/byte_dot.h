// Dot products of four bytes in each lane. All are exact, so all give the same integers.
#pragma once

#include "model/cpu/lanes.h"

#if defined(__AVX2__) && !defined(__AVX512F__) && __has_include(<avxvnniintrin.h>)
#define TOKENRACE_HAS_AVX_VNNI  // a compiler that has the header has an assembler that knows it
#include <cpuid.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace tokenrace::model {

using LaneBytes = int8_t __attribute__((vector_size(kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using UnsignedShorts = uint16_t __attribute__((vector_size(4 * kLanes)));

// Or the compiler regroups a slice's integer sums, and runs out of registers.
TOKENRACE_INLINE Ints settled(Ints sums) {
#if defined(__AVX2__)
  asm("" : "+v"(sums));
#elif defined(__x86_64__)
  asm("" : "+x"(sums));
#elif defined(__aarch64__)
  asm("" : "+w"(sums));
#endif
  return sums;
}

// pair_products multiplies unsigned bytes by signed ones, and adds neighbours; that must fit 16
// bits. pair_sums adds those neighbours in turn. looked_up gives table[i] for each byte i below 16.
#if defined(__AVX512F__)

TOKENRACE_INLINE Ints pair_products(Ints a, Ints b) {
  return (Ints)_mm512_maddubs_epi16((__m512i)a, (__m512i)b);
}
TOKENRACE_INLINE Ints pair_sums(Ints x) {
  return (Ints)_mm512_madd_epi16((__m512i)x, _mm512_set1_epi16(1));
}
TOKENRACE_INLINE Ints looked_up(const uint8_t* table, Ints codes) {
  const __m512i entries = _mm512_maskz_broadcast_i32x4(0xFFFF, load_as<__m128i>(table));
  return (Ints)_mm512_shuffle_epi8(entries, (__m512i)codes);
}
TOKENRACE_INLINE Ints ints_of(LaneBytes x) {
  return (Ints)_mm512_maskz_cvtepi8_epi32(0xFFFF, (__m128i)x);
}
TOKENRACE_INLINE LaneBytes bytes_of(Ints x) { return __builtin_convertvector(x, LaneBytes); }

#elif defined(__AVX2__)

TOKENRACE_INLINE Ints pair_products(Ints a, Ints b) {
  return (Ints)_mm256_maddubs_epi16((__m256i)a, (__m256i)b);
}
TOKENRACE_INLINE Ints pair_sums(Ints x) {
  return (Ints)_mm256_madd_epi16((__m256i)x, _mm256_set1_epi16(1));
}
TOKENRACE_INLINE Ints looked_up(const uint8_t* table, Ints codes) {
  const __m256i entries = _mm256_broadcastsi128_si256(load_as<__m128i>(table));
  return (Ints)_mm256_shuffle_epi8(entries, (__m256i)codes);
}
TOKENRACE_INLINE Ints ints_of(LaneBytes x) {
  return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128((int64_t)x));
}
TOKENRACE_INLINE LaneBytes bytes_of(Ints x) {
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
  return (LaneBytes)_mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts));
}

#else

TOKENRACE_INLINE Shorts even_bytes(Ints x) { return (Shorts)((UnsignedShorts)x << 8) >> 8; }
TOKENRACE_INLINE Shorts odd_bytes(Ints x) { return (Shorts)x >> 8; }
TOKENRACE_INLINE Ints pair_products(Ints a, Ints b) {
  return (Ints)(((Shorts)a & 255) * even_bytes(b) +
                (Shorts)((UnsignedShorts)a >> 8) * odd_bytes(b));
}
TOKENRACE_INLINE Ints pair_sums(Ints x) { return ((Ints)((Unsigneds)x << 16) >> 16) + (x >> 16); }
#ifdef __aarch64__
TOKENRACE_INLINE Ints looked_up(const uint8_t* table, Ints codes) {
  return (Ints)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)codes);
}
#else
TOKENRACE_APART inline Ints looked_up(const uint8_t* table, Ints codes) {
  Unsigneds found{};
  for (int shift = 0; shift < 32; shift += 8) {
    const Ints own = codes >> shift & 15;
    found |= Unsigneds{table[own[0]], table[own[1]], table[own[2]], table[own[3]]} << shift;
  }
  return (Ints)found;
}
#endif
TOKENRACE_INLINE Ints ints_of(LaneBytes x) { return __builtin_convertvector(x, Ints); }
TOKENRACE_INLINE LaneBytes bytes_of(Ints x) { return __builtin_convertvector(x, LaneBytes); }

#endif

// A Dot is made from a vector of weights, as unsigned bytes above their zero. `add_to` takes four
// signed inputs, the same in every lane and never -128. If it keeps that zero in its products, a
// sum begins at `start_of` what cancels it, for the first two inputs of each four and the last two.
struct WideSums {
  static int32_t start_of(int32_t first, int32_t last) { return first + last; }
  static TOKENRACE_INLINE Ints total(Ints sums) { return sums; }
};

// For codes so small that a whole group's sums fit 16 bits. On their way there they may wrap.
struct NarrowDot {
  static constexpr bool kKeepsZero = true;
  Ints weights;

  NarrowDot() = default;
  TOKENRACE_INLINE explicit NarrowDot(Ints stored) : weights(stored) {}
  static int32_t start_of(uint32_t first, uint32_t last) { return (first & 0xFFFF) | last << 16; }
  TOKENRACE_INLINE Ints add_to(Ints sums, Ints inputs) const {
    return (Ints)((UnsignedShorts)sums + (UnsignedShorts)pair_products(weights, inputs));
  }
  static TOKENRACE_INLINE Ints total(Ints sums) { return pair_sums(sums); }
};

// For any bytes whose zero is 128. With their signs moved to the inputs, two products fit 16 bits.
struct PlainDot : WideSums {
  static constexpr bool kKeepsZero = false;
  PlainDot() = default;

#if defined(__AVX512F__)
  __m512i magnitudes;
  __mmask64 negative;

  TOKENRACE_INLINE explicit PlainDot(Ints stored) {
    const __m512i weights = (__m512i)stored ^ _mm512_set1_epi8(-128);
    magnitudes = _mm512_abs_epi8(weights);
    negative = _mm512_movepi8_mask(weights);
  }
  TOKENRACE_INLINE Ints add_to(Ints sums, Ints inputs) const {
    const __m512i x = _mm512_mask_sub_epi8((__m512i)inputs, negative, __m512i{}, (__m512i)inputs);
    return sums + pair_sums(pair_products((Ints)magnitudes, (Ints)x));
  }
#elif defined(__AVX2__)
  __m256i weights, magnitudes;

  TOKENRACE_INLINE explicit PlainDot(Ints stored)
      : weights((__m256i)stored ^ _mm256_set1_epi8(-128)), magnitudes(_mm256_abs_epi8(weights)) {}
  TOKENRACE_INLINE Ints add_to(Ints sums, Ints inputs) const {
    const __m256i x = _mm256_sign_epi8((__m256i)inputs, weights);
    return sums + pair_sums(pair_products((Ints)magnitudes, (Ints)x));
  }
#else
  Shorts even, odd;

  TOKENRACE_INLINE explicit PlainDot(Ints stored)
      : even(((Shorts)stored & 255) - 128), odd((Shorts)((UnsignedShorts)stored >> 8) - 128) {}
  TOKENRACE_INLINE Ints add_to(Ints sums, Ints inputs) const {
    return sums + pair_sums((Ints)(even * even_bytes(inputs) + odd * odd_bytes(inputs)));
  }
#endif
};

#if defined(__AVX512F__) || defined(TOKENRACE_HAS_AVX_VNNI)
#define TOKENRACE_HAS_VNNI_DOT

// In assembly, since the rest of this build must run on processors that lack the instruction.
struct VnniDot : WideSums {
  static constexpr bool kKeepsZero = true;
  Ints weights;

  VnniDot() = default;
  TOKENRACE_INLINE explicit VnniDot(Ints stored) : weights(stored) {}
#ifdef __AVX512F__
  static bool is_available() { return __builtin_cpu_supports("avx512vnni"); }
  TOKENRACE_INLINE Ints add_to(Ints sums, Ints inputs) const {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));
    return sums;
  }
#else
  static bool is_available() {
    static const bool has_it = [] {  // asked once, since cpuid traps in a virtual machine
      unsigned features, b, c, d;
      return __get_cpuid_count(7, 1, &features, &b, &c, &d) && features & bit_AVXVNNI;
    }();
    return has_it;
  }
  TOKENRACE_INLINE Ints add_to(Ints sums, Ints inputs) const {
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(inputs));
    return sums;
  }
#endif
};

#endif

// Calls visit with a null pointer to the fastest Dot for bytes that have this zero.
template <int kZero, class Visit>
void with_dot([[maybe_unused]] bool may_use_vnni, const Visit& visit) {
#ifdef TOKENRACE_HAS_VNNI_DOT
  if (may_use_vnni && VnniDot::is_available()) return visit(static_cast<VnniDot*>(nullptr));
#endif
  visit(static_cast<std::conditional_t<kZero == 128, PlainDot, NarrowDot>*>(nullptr));
}

}  // namespace tokenrace::model
