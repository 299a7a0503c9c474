// Dot products of four bytes in each lane. All are exact, so all give the same integers.
#pragma once

#include "model/cpu/lanes.h"

namespace tokenrace::model {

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

// Each is made from a vector of weights, stored as unsigned bytes 128 above their values. `add_to`
// takes four signed inputs, the same in every lane. Neither side holds -128.
#if defined(__AVX512F__)

inline bool has_vnni() { return __builtin_cpu_supports("avx512vnni"); }

struct VnniDot {
  static constexpr bool kKeepsOffset = true;  // so its sums are 128 times the inputs too high
  static constexpr int kMostRows = 6;
  Ints weights;

  TOKENRACE_INLINE explicit VnniDot(Ints stored) : weights(stored) {}
  // In assembly, since the rest of this build must run on processors that lack the instruction.
  TOKENRACE_INLINE Ints add_to(Ints sums, Ints inputs) const {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));
    return sums;
  }
};

// With the weights' signs moved to the inputs, a sum of two products fits 16 bits.
struct PlainDot {
  static constexpr bool kKeepsOffset = false;
  static constexpr int kMostRows = 6;
  __m512i magnitudes;
  __mmask64 negative;

  TOKENRACE_INLINE explicit PlainDot(Ints stored) {
    const __m512i weights = (__m512i)stored ^ _mm512_set1_epi8(-128);
    magnitudes = _mm512_abs_epi8(weights);
    negative = _mm512_movepi8_mask(weights);
  }
  TOKENRACE_INLINE Ints add_to(Ints sums, Ints inputs) const {
    const __m512i x = _mm512_mask_sub_epi8((__m512i)inputs, negative, __m512i{}, (__m512i)inputs);
    return sums +
           (Ints)_mm512_madd_epi16(_mm512_maddubs_epi16(magnitudes, x), _mm512_set1_epi16(1));
  }
};

#elif defined(__AVX2__)

// With the weights' signs moved to the inputs, a sum of two products fits 16 bits.
struct PlainDot {
  static constexpr bool kKeepsOffset = false;
  static constexpr int kMostRows = 4;
  __m256i weights, magnitudes;

  TOKENRACE_INLINE explicit PlainDot(Ints stored)
      : weights((__m256i)stored ^ _mm256_set1_epi8(-128)), magnitudes(_mm256_abs_epi8(weights)) {}
  TOKENRACE_INLINE Ints add_to(Ints sums, Ints inputs) const {
    const __m256i pairs =
        _mm256_maddubs_epi16(magnitudes, _mm256_sign_epi8((__m256i)inputs, weights));
    return sums + (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
  }
};

#else

// Even and odd bytes apart, as 16-bit numbers. Here too a sum of two products fits.
struct PlainDot {
  using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
  using UnsignedShorts = uint16_t __attribute__((vector_size(4 * kLanes)));
  static constexpr bool kKeepsOffset = false;
  static constexpr int kMostRows = 4;
  Shorts even, odd;

  TOKENRACE_INLINE explicit PlainDot(Ints stored)
      : even(((Shorts)stored & 255) - 128), odd((Shorts)((UnsignedShorts)stored >> 8) - 128) {}
  TOKENRACE_INLINE Ints add_to(Ints sums, Ints inputs) const {
    const Shorts even_inputs = (Shorts)((UnsignedShorts)inputs << 8) >> 8;
    const Ints pairs = (Ints)(even * even_inputs + odd * ((Shorts)inputs >> 8));
    return sums + ((Ints)((Unsigneds)pairs << 16) >> 16) + (pairs >> 16);
  }
};

#endif

#ifndef __AVX512F__
inline bool has_vnni() { return false; }
using VnniDot = PlainDot;
#endif

}  // namespace tokenrace::model
