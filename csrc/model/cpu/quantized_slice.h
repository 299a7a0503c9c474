// How the types of ggml_types.h lie in panels. Every code, scale and offset keeps its value.
#pragma once

#include "model/cpu/ggml_types.h"
#include "model/cpu/matrix.h"

namespace tokenrace::model {

// A quad is four codes of one output, a byte each. A part has a quad of every output, or with
// fewer than 8 bits the nibbles of two. A group's fifth and sixth bits share its last part.
template <class Type>
struct QuantizedSlice {
  using Part = uint8_t[kPanelWidth][4];
  using Scale = typename Type::Scale;
  static constexpr int kInputs = 64, kGroups = kInputs / Type::kGroup, kQuads = Type::kGroup / 4;
  static constexpr int kTopBits = Type::kBits % 4, kPartsOfGroup = kQuads * Type::kBits / 8;
  static constexpr int kPlanes = kGroups * kPartsOfGroup;

  template <class Number>
  using Pair = Line<Number>[1 + Type::kHasOffsets];  // for the scale, and for any offset
  static constexpr int kScaleBytes = kGroups * sizeof(Pair<Scale>);
  static constexpr int kUnitBytes = Type::kHasUnits * sizeof(Pair<Float16>);

  Parts<Part> parts;
  Pair<Scale>* scales;
  Pair<Float16>* first_units;
  uint64_t number;

  QuantizedSlice(Parts<Part> parts, const Scales& at)
      : parts(parts),
        scales(reinterpret_cast<Pair<Scale>*>(at.own)),
        first_units(reinterpret_cast<Pair<Float16>*>(at.first_units)),
        number(at.slice) {}
  void advance() { parts.first += sizeof(Part), scales += kGroups, ++number; }

  Pair<Float16>& units() const { return first_units[number / kSlicesOfUnit]; }

  // A number for each output: [0] for its scale, and [1] for any offset.
  struct Factors {
    Floats of[1 + Type::kHasOffsets][2];

    Floats scales(int half) const { return of[0][half]; }
    Floats offsets(int half) const {
      return Type::kHasOffsets ? of[Type::kHasOffsets][half] : Floats{};
    }
  };

  template <class Number>
  static TOKENRACE_INLINE Factors widened(const Pair<Number>& pair) {
    Factors wide;
    TOKENRACE_UNROLL
    for (int i = 0; i < 2 + 2 * Type::kHasOffsets; ++i)
      wide.of[i / 2][i % 2] = pair[i / 2].vector(i % 2);
    return wide;
  }

  TOKENRACE_INLINE Factors wide_units() const {
    return Type::kHasUnits ? widened(units()) : Factors{};
  }
  bool begins_superblock() const { return Type::kHasUnits && number % kSlicesOfUnit == 0; }

  TOKENRACE_INLINE Factors factors(int group, const Factors& units) const {
    Factors own = widened(scales[group]);
    TOKENRACE_UNROLL
    for (int i = 0; i < Type::kHasUnits * (2 + 2 * Type::kHasOffsets); ++i)
      own.of[i / 2][i % 2] *= units.of[i / 2][i % 2];
    return own;
  }

  // A quad of half the outputs, as bytes that lie Type::kZero above their values. part_of(i)
  // points to each part of its group.
  template <class PartOf>
  static TOKENRACE_INLINE Ints quad_of(const PartOf& part_of, int quad, int half) {
    const auto part = [&](int plane) TOKENRACE_INLINE_LAMBDA {
      return load_as<Unsigneds>((*part_of(plane))[half * kLanes]);
    };
    if constexpr (Type::kBits == 8) return (Ints)part(quad);
    Unsigneds codes = part(quad / 2) >> quad % 2 * 4 & 0x0F0F0F0F;
    if constexpr (kTopBits > 0) {
      const Unsigneds tops = part(kPartsOfGroup - 1);
      const int at = quad * kTopBits;
      codes |= (at < 4 ? tops << (4 - at) : tops >> (at - 4)) & 0x10101010 * ((1 << kTopBits) - 1);
    }
    if constexpr (Type::kTable != nullptr) return looked_up(Type::kTable, (Ints)codes);
    return (Ints)codes;
  }

  Parts<Part> parts_of(int group) const {
    return {parts.first + group * kPartsOfGroup * parts.plane_bytes, parts.plane_bytes};
  }

  void read(int lane, float* weights) const {
    const int half = lane / kLanes, own = lane % kLanes;
#pragma GCC unroll 1
    for (int group = 0; group < kGroups; ++group) {
      const Factors all = factors(group, wide_units());
      const float scale = all.scales(half)[own], offset = all.offsets(half)[own];
#pragma GCC unroll 1
      for (int quad = 0; quad < kQuads; ++quad) {
        const uint32_t bytes = quad_of([&](int i) { return &parts_of(group)[i]; }, quad, half)[own];
        for (int i = 0; i < 4; ++i) {
          *weights++ = scale * (static_cast<int>(bytes >> 8 * i & 255) - Type::kZero) + offset;
        }
      }
    }
  }

  // Takes group `from` of a block as its group `to`.
  TOKENRACE_INLINE void set(int lane, int to, const typename Type::Fields& block, int from) const {
    scales[to][0].set(lane, block.scales[from]);
    if constexpr (Type::kHasOffsets) scales[to][1].set(lane, block.offsets[from]);
    if constexpr (Type::kHasUnits) {
      if (from == 0) units()[0].set(lane, block.scale_unit);
      if (from == 0 && Type::kHasOffsets) units()[Type::kHasOffsets].set(lane, block.offset_unit);
    }
    uint32_t words[kPartsOfGroup] = {};
    TOKENRACE_UNROLL
    for (int quad = 0; quad < kQuads; ++quad) {
      const auto codes = load_as<uint32_t>(block.codes + from * Type::kGroup + 4 * quad);
      if constexpr (Type::kBits == 8) {
        words[quad] = codes;
      } else {
        words[quad / 2] |= (kTopBits ? codes & 0x0F0F0F0F : codes) << quad % 2 * 4;
        if (kTopBits) words[kPartsOfGroup - 1] |= (codes >> 4 & 0x03030303) << quad * kTopBits;
      }
    }
    const Parts<Part> own = parts_of(to);
    TOKENRACE_UNROLL
    for (int i = 0; i < kPartsOfGroup; ++i) std::memcpy(own[i][lane], words + i, 4);
  }
};

}  // namespace tokenrace::model
