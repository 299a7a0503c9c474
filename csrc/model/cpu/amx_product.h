// Up to 32 rows times one bfloat16 panel, on Intel's matrix unit. That multiplies only bfloat16,
// so each input goes in as three whose sum it is. No input or product is rounded, as in float32.
#pragma once

#include "common/amx.h"
#include "model/cpu/float_product.h"

#if defined(TOKENRACE_KNOWS_AMX) && defined(__AVX512F__)
#define TOKENRACE_HAS_AMX_PRODUCT

namespace tokenrace::model {

// 16 rows of 64 bytes. In assembly, since the rest of this build must run on processors that lack
// the instructions.
template <int kNumber>
struct TileRegister {
  static TOKENRACE_INLINE void zero() { asm volatile("tilezero %%tmm%c0" ::"i"(kNumber)); }
  static TOKENRACE_INLINE void load(const void* from, int64_t stride) {
    asm volatile("tileloadd (%0,%1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kNumber) : "memory");
  }
  // Leaves the first-level cache to the weights.
  static TOKENRACE_INLINE void stream(const void* from, int64_t stride) {
    asm volatile("tileloaddt1 (%0,%1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kNumber) : "memory");
  }
  static TOKENRACE_INLINE void store(void* to, int64_t stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1)" ::"r"(to), "r"(stride), "i"(kNumber) : "memory");
  }
  template <int kInputs, int kWeights>
  static TOKENRACE_INLINE void add_product(TileRegister<kInputs>, TileRegister<kWeights>) {
    asm volatile("tdpbf16ps %%tmm%c0, %%tmm%c1, %%tmm%c2" ::"i"(kWeights), "i"(kInputs),
                 "i"(kNumber));
  }
};

struct AmxProduct {
  using Slice = PairSlice;
  static constexpr int kRowsTogether = 16, kMostRows = 32, kPieces = 3;
  static constexpr bool kTakesAnyRows = false;
  static constexpr int64_t kBlockBytes = 896 << 10;

  // One row's part of a slice. Each piece has the next 8 of a number's 24 bits.
  struct Inputs {
    uint16_t pieces[kPieces][Slice::kInputs];

    TOKENRACE_INLINE void set(const float* from, int64_t count) {
      using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
      for (int i = 0; i < Slice::kInputs; i += kLanes) {
        Floats rest = load_some(from + i, count - i);
        for (auto& piece : pieces) {
          const Halves top = __builtin_convertvector((Unsigneds)rest >> 16, Halves);
          std::memcpy(piece + i, &top, sizeof top);
          rest -= (Floats)((Unsigneds)rest & 0xFFFF0000);
        }
      }
    }
  };

  // A thread holds one while it multiplies, since torch sets the registers' shapes too.
  struct Registers {
    explicit Registers(int64_t rows) {
      const uint8_t n = std::min<int64_t>(rows, kRowsTogether);  // of the upper three
      const struct alignas(kLineBytes) {
        uint8_t palette[16];
        uint16_t bytes[16];
        uint8_t rows[16];
      } shapes{{1}, {64, 64, 64, 64, 64, 64, 64, 64}, {n, n, 16, 16, n, 16, 16, 16}};
      asm volatile("ldtilecfg %0" ::"m"(shapes));
    }
    ~Registers() { asm volatile("tilerelease"); }
  };

  template <int kRows>
  static void multiply(Slice slice, int64_t slices, const Inputs* inputs, Lookahead ahead,
                       const Floats (*start)[2], Floats (*results)[2]) {
    multiply_rows<(kRows > kRowsTogether)>(kRows, slice, slices, inputs, ahead, start, results);
  }

 private:
  // It may read up to 15 rows too many, which change no other row's results.
  template <bool kHasLower>
  [[gnu::noinline]] static void multiply_rows(int64_t rows, Slice slice, int64_t slices,
                                              const Inputs* inputs, Lookahead ahead,
                                              const Floats (*start)[2], Floats (*results)[2]) {
    TileRegister<0> upper_left;
    TileRegister<1> upper_right;
    TileRegister<2> lower_left;
    TileRegister<3> lower_right;
    TileRegister<4> upper;
    TileRegister<5> lower;
    TileRegister<6> left;
    TileRegister<7> right;
    upper_left.zero(), upper_right.zero(), lower_left.zero(), lower_right.zero();
    if (start) {
      upper_left.load(&start[0][0], sizeof *start), upper_right.load(&start[0][1], sizeof *start);
    }
    if (start && kHasLower) {
      lower_left.load(&start[kRowsTogether][0], sizeof *start);
      lower_right.load(&start[kRowsTogether][1], sizeof *start);
    }
    for (; slices > 0; --slices, slice.advance(), ahead.advance(), inputs += rows) {
      left.load(slice.parts.first, slice.parts.plane_bytes);
      right.load(slice.parts.first + kLineBytes, slice.parts.plane_bytes);
      auto parts = slice.parts;
      TOKENRACE_UNROLL
      for (int piece = 0; piece < kPieces; ++piece) {
        upper.stream(inputs->pieces[piece], sizeof(Inputs));
        upper_left.add_product(upper, left), upper_right.add_product(upper, right);
        TOKENRACE_UNROLL
        for (int i = piece; i < Slice::kPlanes; i += kPieces) ahead.fetch<false>(parts.take());
        if (!kHasLower) continue;
        lower.stream(inputs[kRowsTogether].pieces[piece], sizeof(Inputs));
        lower_left.add_product(lower, left), lower_right.add_product(lower, right);
      }
    }
    upper_left.store(&results[0][0], sizeof *results);
    upper_right.store(&results[0][1], sizeof *results);
    if (!kHasLower) return;
    lower_left.store(&results[kRowsTogether][0], sizeof *results);
    lower_right.store(&results[kRowsTogether][1], sizeof *results);
  }
};

}  // namespace tokenrace::model

#endif
