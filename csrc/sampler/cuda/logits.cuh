// A row of logits as it lies in memory, read a group at a time.
#pragma once

#include <cuda_fp16.h>

#include <type_traits>

#include "sampler/call.h"
#include "sampler/cuda/thread_block.cuh"

namespace tokenrace {

// Its arrays take only constant indices, since any other would move them out of registers.
struct Group {
  TOKENRACE_DEVICE float get(int index) const {
    float x = at[0];
#pragma unroll
    for (int i = 1; i < kGroupSize; ++i) x = i == index ? at[i] : x;
    return x;
  }

  TOKENRACE_DEVICE void set(int index, float x) {
#pragma unroll
    for (int i = 0; i < kGroupSize; ++i) at[i] = i == index ? x : at[i];
  }

  // Bit i is set if test(at[i], i).
  template <class Test>
  TOKENRACE_DEVICE uint32_t where(const Test& test) const {
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < kGroupSize; ++i) bits |= test(at[i], i) ? 1u << i : 0;
    return bits;
  }

  TOKENRACE_DEVICE float max() const {
    float x = at[0];
#pragma unroll
    for (int i = 1; i < kGroupSize; ++i) x = fmaxf(x, at[i]);
    return x;
  }

  float at[kGroupSize];
};

// A loop over the bits, unlike a branch for each, keeps a warp's threads in step.
template <class Visit>
TOKENRACE_DEVICE void for_each_bit(uint32_t bits, const Visit& visit) {
#pragma unroll 1
  for (; bits != 0; bits &= bits - 1) visit(__ffs(static_cast<int>(bits)) - 1);
}

template <Dtype kDtype>
class Logits {
  using Element = std::conditional_t<kDtype == kFloat32, uint32_t, uint16_t>;
  static constexpr int kPerWord = 4 / sizeof(Element);
  static constexpr int kWords = kGroupSize / kPerWord;

 public:
  // A group before it is widened. Nothing waits for a load until then, so several can be in flight.
  struct Fetched {
    uint32_t words[kWords];
  };

  TOKENRACE_DEVICE explicit Logits(const RowInput& input)
      : call_(input.call),
        row_(static_cast<const Element*>(call_.logits) + input.row * call_.row_stride) {}

  TOKENRACE_DEVICE float at(int32_t id) const { return widen(row_[id * call_.column_stride]); }

  // The group from id `first` on, with -inf for ids past the vocabulary.
  TOKENRACE_DEVICE Fetched fetch(int32_t first) const {
    Fetched fetched{};
    const bool is_aligned = call_.column_stride == 1 && reinterpret_cast<uintptr_t>(row_) % 16 == 0;
    if (is_aligned && first + kGroupSize <= call_.vocab_size) {
#pragma unroll
      for (int i = 0; i < kWords; i += 4) {
        const uint4 quad = __ldg(reinterpret_cast<const uint4*>(row_ + first) + i / 4);
        fetched.words[i] = quad.x, fetched.words[i + 1] = quad.y;
        fetched.words[i + 2] = quad.z, fetched.words[i + 3] = quad.w;
      }
      return fetched;
    }
#pragma unroll
    for (int i = 0; i < kGroupSize; ++i) {
      const int32_t id = first + i;
      const uint32_t bits = id < call_.vocab_size ? row_[id * call_.column_stride] : kMinusInfinity;
      fetched.words[i / kPerWord] |= bits << (i % kPerWord * 16);
    }
    return fetched;
  }

  static TOKENRACE_DEVICE Group widen(const Fetched& fetched) {
    Group group;
#pragma unroll
    for (int i = 0; i < kGroupSize; ++i) {
      group.at[i] = widen(static_cast<Element>(fetched.words[i / kPerWord] >> (i % kPerWord * 16)));
    }
    return group;
  }

 private:
  static constexpr uint32_t kMinusInfinity =
      kDtype == kFloat32 ? 0xFF800000 : (kDtype == kFloat16 ? 0xFC00 : 0xFF80);

  static TOKENRACE_DEVICE float widen(Element bits) {
    if constexpr (kDtype == kFloat16) {
      return __half2float(__ushort_as_half(bits));
    } else {
      return __uint_as_float(kDtype == kFloat32 ? bits : uint32_t{bits} << 16);
    }
  }

  const SampleCall& call_;
  const Element* row_;
};

}  // namespace tokenrace
