// A row of logits as it lies in memory, read a group at a time.
#pragma once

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

class Logits {
 public:
  // A group before it is widened. Nothing waits for a load until then, so several can be in flight.
  // One of 16-bit logits fills half of it.
  struct Fetched {
    uint32_t words[kGroupSize];
  };

  TOKENRACE_DEVICE explicit Logits(const RowInput& input)
      : call_(input.call),
        row_(static_cast<const char*>(call_.logits) +
             input.row * call_.row_stride * (is_wide() ? 4 : 2)) {}

  TOKENRACE_DEVICE float at(int32_t id) const {
    return is_wide() ? __uint_as_float(bits_at<uint32_t>(id)) : widen(bits_at<uint16_t>(id));
  }

  // The group from id `first` on, with -inf for ids past the vocabulary.
  TOKENRACE_DEVICE Fetched fetch(int32_t first) const {
    if (is_wide()) return fetch<uint32_t>(first, 0xFF800000);
    return fetch<uint16_t>(first, call_.dtype == kFloat16 ? 0xFC00 : 0xFF80);
  }

  TOKENRACE_DEVICE Group widen(const Fetched& fetched) const {
    Group group;
    if (is_wide()) {
#pragma unroll
      for (int i = 0; i < kGroupSize; ++i) group.at[i] = __uint_as_float(fetched.words[i]);
    } else {
#pragma unroll
      for (int i = 0; i < kGroupSize; ++i) {
        group.at[i] = widen(static_cast<uint16_t>(fetched.words[i / 2] >> (i % 2 * 16)));
      }
    }
    return group;
  }

 private:
  TOKENRACE_DEVICE bool is_wide() const { return call_.dtype == kFloat32; }

  TOKENRACE_DEVICE float widen(uint16_t bits) const {
    return call_.dtype == kFloat16 ? half_to_float(bits) : __uint_as_float(uint32_t{bits} << 16);
  }

  template <class Element>
  TOKENRACE_DEVICE Element bits_at(int32_t id) const {
    return reinterpret_cast<const Element*>(row_)[id * call_.column_stride];
  }

  template <class Element>
  TOKENRACE_DEVICE Fetched fetch(int32_t first, Element minus_infinity) const {
    constexpr int kPerWord = 4 / sizeof(Element);
    Fetched fetched{};
    const bool is_aligned = call_.column_stride == 1 && reinterpret_cast<uint64_t>(row_) % 16 == 0;
    if (is_aligned && first + kGroupSize <= call_.vocab_size) {
      const auto* quads = reinterpret_cast<const uint4*>(row_ + first * sizeof(Element));
#pragma unroll
      for (int i = 0; i < kGroupSize / kPerWord; i += 4) {
        const uint4 quad = __ldg(quads + i / 4);
        fetched.words[i] = quad.x, fetched.words[i + 1] = quad.y;
        fetched.words[i + 2] = quad.z, fetched.words[i + 3] = quad.w;
      }
      return fetched;
    }
#pragma unroll
    for (int i = 0; i < kGroupSize; ++i) {
      const int32_t id = first + i;
      const uint32_t bits = id < call_.vocab_size ? bits_at<Element>(id) : minus_infinity;
      fetched.words[i / kPerWord] |= bits << (i % kPerWord * 16);
    }
    return fetched;
  }

  const SampleCall& call_;
  const char* row_;
};

}  // namespace tokenrace
