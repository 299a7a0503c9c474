// A few rows times one panel of a ggml type. A group is summed in integers, and the groups in
// float32.
#pragma once

#include "model/cpu/float_product.h"
#include "model/cpu/quantized_slice.h"

namespace tokenrace::model {

// What a product subtracts from each code. Five-bit codes from 0 would overflow sums of 16 bits,
// so they are centred, and their offset makes up for that.
template <class Type>
constexpr int kMiddle = Type::kHasOffsets && Type::kBits == 5 ? 16 : Type::kZero;

template <class Type, class Dot>
struct QuantizedProduct : VectorProduct {
  using Slice = QuantizedSlice<Type>;
  static constexpr int kMostRows = 32;
  static constexpr bool kTakesAnyRows = true;

  // One row's part of a slice.
  struct Inputs {
    ByteInputs<Type::kGroup> groups[Slice::kGroups];

    TOKENRACE_INLINE void set(const float* from, int64_t count) {
      for (int i = 0; i < Slice::kGroups; ++i) {
        groups[i].template set<Dot>(from + i * Type::kGroup, count - i * Type::kGroup,
                                    kMiddle<Type>);
      }
    }
  };

  // Rows share the work of unpacking a group. A lone row keeps its sums in registers instead.
  static void multiply(int64_t rows, Slice slice, int64_t slices, const Inputs* inputs,
                       Lookahead ahead, const Floats (*start)[2], Floats (*sums)[2]) {
    if (!start) std::memset(sums, 0, rows * sizeof *sums);
    if (start && start != sums) std::memcpy(sums, start, rows * sizeof *sums);
    if (rows > 1) return multiply_many(rows, slice, slices, inputs, ahead, sums);
    Floats own[2] = {sums[0][0], sums[0][1]};
    each_group(slice, slices, ahead, [&](const Group& group) TOKENRACE_INLINE_LAMBDA {
      const auto weights = [&](int quad, int half)
                               TOKENRACE_INLINE_LAMBDA { return group.weights(quad, half); };
      add(weights, group.factors, inputs[group.slice].groups[group.place], own);
    });
    sums[0][0] = own[0], sums[0][1] = own[1];
  }

 private:
  using Factors = typename Slice::Factors;

  struct Group {
    int64_t slice;  // counted from the product's first
    int place;      // in that slice
    Factors factors;
    const typename Slice::Part* parts[Slice::kPartsOfGroup];

    TOKENRACE_INLINE Dot weights(int quad, int half) const {
      const auto part_of = [&](int i) TOKENRACE_INLINE_LAMBDA { return parts[i]; };
      return Dot(Slice::quad_of(part_of, quad, half));
    }
  };

  static void multiply_many(int64_t rows, Slice slice, int64_t slices, const Inputs* inputs,
                            Lookahead ahead, Floats (*sums)[2]) {
    each_group(slice, slices, ahead, [&](const Group& group) TOKENRACE_INLINE_LAMBDA {
      Dot unpacked[Slice::kQuads][2];
      TOKENRACE_UNROLL
      for (int i = 0; i < 2 * Slice::kQuads; ++i)
        unpacked[i / 2][i % 2] = group.weights(i / 2, i % 2);
      const auto weights = [&](int quad, int half)
                               TOKENRACE_INLINE_LAMBDA { return unpacked[quad][half]; };
#pragma GCC unroll 1
      for (int64_t row = 0; row < rows; ++row) {
        add(weights, group.factors, inputs[group.slice * rows + row].groups[group.place],
            sums[row]);
      }
    });
  }

  template <class Visit>
  static TOKENRACE_INLINE void each_group(Slice slice, int64_t slices, Lookahead ahead,
                                          const Visit& visit) {
    Factors units = slice.wide_units();
    for (int64_t number = 0; number < slices; ++number, slice.advance(), ahead.advance()) {
      if (slice.begins_superblock()) units = slice.wide_units();
      ahead.fetch(*reinterpret_cast<const char (*)[Slice::kScaleBytes]>(slice.scales));
      auto parts = slice.parts;
#pragma GCC unroll 1
      for (int place = 0; place < Slice::kGroups; ++place) {
        Group group{number, place, slice.factors(place, units), {}};
        TOKENRACE_UNROLL
        for (auto& part : group.parts) ahead.fetch(*(part = &parts.take()));
        if constexpr (kMiddle<Type> != Type::kZero) {
          auto& [scales, offsets] = group.factors.of;
          for (int half : {0, 1}) offsets[half] += scales[half] * kMiddle<Type>;
        }
        visit(group);
      }
    }
  }

  template <class Weights>
  static TOKENRACE_INLINE void add(const Weights& weights, const Factors& factors,
                                   const ByteInputs<Type::kGroup>& inputs, Floats (&sums)[2]) {
    const Ints start = Ints{} + (Dot::kKeepsZero && kMiddle<Type> ? inputs.start : 0);
    Ints dots[2] = {start, start};
    TOKENRACE_UNROLL
    for (int quad = 0; quad < Slice::kQuads; ++quad) {
      const Ints x = Ints{} + load_as<int32_t>(inputs.x + 4 * quad);
      dots[0] = settled(weights(quad, 0).add_to(dots[0], x));
      dots[1] = settled(weights(quad, 1).add_to(dots[1], x));
    }
    const float step = inputs.step, total = inputs.sum;
    TOKENRACE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Floats dot = __builtin_convertvector(Dot::total(dots[half]), Floats);
      Floats sum = multiply_add(dot, factors.scales(half) * step, sums[half]);
      if (Type::kHasOffsets) sum = multiply_add(factors.offsets(half), splat(total), sum);
      sums[half] = sum;
    }
  }
};

}  // namespace tokenrace::model
