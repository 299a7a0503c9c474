// The blocks of GGUF's quantized types. In all of them a weight is scale * value + offset, where
// a code stands for the value, and a group of 16 or 32 weights shares the scale and the offset.
#pragma once

#include <tuple>

#include "model/cpu/lanes.h"

namespace tokenrace::model {

// A Scale of int8_t counts in the units of its superblock, which has 256 weights.
template <int kCodeBits, int kCodeZero, class ScaleType, bool kOffsets, int kGroupSize = 32>
struct Coding {
  using Scale = ScaleType;
  static constexpr int kBits = kCodeBits, kGroup = kGroupSize;
  static constexpr int kZero = kCodeZero;  // the code, or the table's entry, whose value is 0
  static constexpr bool kHasOffsets = kOffsets, kHasUnits = std::is_same_v<Scale, int8_t>;
  static constexpr int kSize = kHasUnits ? 256 : 32;
  static constexpr const uint8_t* kTable = nullptr;

  // A block with each number by itself.
  struct Fields {
    uint8_t codes[kSize];
    Scale scales[kSize / kGroup], offsets[kSize / kGroup];
    Float16 scale_unit, offset_unit;
  };
};

// Most types have the first half of a run in the low nibbles, and the second in the high ones.
template <int kBytes>
TOKENRACE_INLINE void split_nibbles(const uint8_t* from, uint8_t* codes) {
  using Words = uint32_t __attribute__((vector_size(16)));
  for (int i = 0; i < kBytes; i += sizeof(Words)) {
    const Words both = load_as<Words>(from + i), low = both & 0x0F0F0F0F, high = (both ^ low) >> 4;
    std::memcpy(codes + i, &low, sizeof low);
    std::memcpy(codes + kBytes + i, &high, sizeof high);
  }
}

// Bit i of the four bytes is the fifth bit of code i.
TOKENRACE_INLINE void add_fifth_bits(const uint8_t* from, uint8_t* codes) {
  constexpr uint64_t kEachByte = 0x0101010101010101;
  for (int i = 0; i < 4; ++i) {
    const uint64_t own_bits = from[i] * kEachByte & 0x8040201008040201;
    const uint64_t eight =
        load_as<uint64_t>(codes + 8 * i) | ((own_bits + 0x7F * kEachByte) >> 3 & 16 * kEachByte);
    std::memcpy(codes + 8 * i, &eight, 8);
  }
}

struct Q4_0 : Coding<4, 8, Float16, false> {
  Float16 scale;
  uint8_t nibbles[16];

  void read(Fields& to) const { to.scales[0] = scale, split_nibbles<16>(nibbles, to.codes); }
};

struct Q4_1 : Coding<4, 0, Float16, true> {
  Float16 scale, offset;
  uint8_t nibbles[16];

  void read(Fields& to) const {
    to.scales[0] = scale, to.offsets[0] = offset;
    split_nibbles<16>(nibbles, to.codes);
  }
};

struct Q5_0 : Coding<5, 16, Float16, false> {
  Float16 scale;
  uint8_t fifth_bits[4], nibbles[16];

  void read(Fields& to) const {
    to.scales[0] = scale;
    split_nibbles<16>(nibbles, to.codes);
    add_fifth_bits(fifth_bits, to.codes);
  }
};

struct Q5_1 : Coding<5, 0, Float16, true> {
  Float16 scale, offset;
  uint8_t fifth_bits[4], nibbles[16];

  void read(Fields& to) const {
    to.scales[0] = scale, to.offsets[0] = offset;
    split_nibbles<16>(nibbles, to.codes);
    add_fifth_bits(fifth_bits, to.codes);
  }
};

struct Q8_0 : Coding<8, 128, Float16, false> {
  Float16 scale;
  int8_t values[32];

  void read(Fields& to) const {
    to.scales[0] = scale;
    for (int i = 0; i < kSize; ++i) to.codes[i] = values[i] + kZero;
  }
};

// Eight scales and eight minima of six bits. The first four of each have a byte, whose top two
// bits belong to one of the last four.
struct KScales {
  Float16 scale_unit, minimum_unit;
  uint8_t scales[4], minima[4], nibbles[4];

  template <class Fields>
  void read(Fields& to) const {
    to.scale_unit = scale_unit, to.offset_unit = minimum_unit;
    for (int i = 0; i < 4; ++i) {
      to.scales[i] = scales[i] & 63, to.scales[4 + i] = scales[i] >> 6 << 4 | (nibbles[i] & 15);
      to.offsets[i] = -(minima[i] & 63);
      to.offsets[4 + i] = -(minima[i] >> 6 << 4 | nibbles[i] >> 4);
    }
  }
};

struct Q4_K : Coding<4, 0, int8_t, true> {
  KScales scales;
  uint8_t nibbles[4][32];

  void read(Fields& to) const {
    scales.read(to);
    for (int run = 0; run < 4; ++run) split_nibbles<32>(nibbles[run], to.codes + 64 * run);
  }
};

struct Q5_K : Coding<5, 0, int8_t, true> {
  KScales scales;
  uint8_t fifth_bits[32], nibbles[4][32];

  void read(Fields& __restrict to) const {
    scales.read(to);
    for (int run = 0; run < 4; ++run) split_nibbles<32>(nibbles[run], to.codes + 64 * run);
    for (int group = 0; group < 8; ++group) {
      for (int i = 0; i < 32; ++i) to.codes[32 * group + i] |= (fifth_bits[i] >> group & 1) << 4;
    }
  }
};

struct Q6_K : Coding<6, 32, int8_t, false, 16> {
  uint8_t nibbles[2][64], top_bits[2][32];
  int8_t scales[16];
  Float16 scale_unit;

  void read(Fields& __restrict to) const {
    to.scale_unit = scale_unit;
    std::copy_n(scales, 16, to.scales);
    for (int run = 0; run < 2; ++run) {
      uint8_t* const codes = to.codes + 128 * run;
      split_nibbles<64>(nibbles[run], codes);
      for (int pair = 0; pair < 4; ++pair) {
        for (int i = 0; i < 32; ++i)
          codes[32 * pair + i] |= (top_bits[run][i] >> 2 * pair & 3) << 4;
      }
    }
  }
};

// From -127 to 113, plus 128.
constexpr uint8_t kNonLinear[16] = {1,   24,  45,  63,  79,  93,  106, 118,
                                    129, 141, 153, 166, 181, 197, 217, 241};

struct IQ4_NL : Coding<4, 128, Float16, false> {
  static constexpr const uint8_t* kTable = kNonLinear;
  Float16 scale;
  uint8_t nibbles[16];

  void read(Fields& to) const { to.scales[0] = scale, split_nibbles<16>(nibbles, to.codes); }
};

struct IQ4_XS : Coding<4, 128, int8_t, false> {
  static constexpr const uint8_t* kTable = kNonLinear;
  Float16 scale_unit;
  uint16_t scale_top_bits;
  uint8_t scale_nibbles[4], nibbles[8][16];

  void read(Fields& to) const {
    to.scale_unit = scale_unit;
    for (int group = 0; group < 8; ++group) {
      const int low = scale_nibbles[group / 2] >> group % 2 * 4 & 15;
      to.scales[group] = (low | (scale_top_bits >> 2 * group & 3) << 4) - 32;
      split_nibbles<16>(nibbles[group], to.codes + 32 * group);
    }
  }
};

// Twice the numbers of FP4, plus 12.
constexpr uint8_t kFloat4[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

struct MXFP4 : Coding<4, 12, PowerOfTwo, false> {
  static constexpr const uint8_t* kTable = kFloat4;
  PowerOfTwo scale;
  uint8_t nibbles[16];

  void read(Fields& to) const { to.scales[0] = scale, split_nibbles<16>(nibbles, to.codes); }
};

// In the order of their formats, from kFirstGgml on.
using GgmlTypes = std::tuple<Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4>;

}  // namespace tokenrace::model
