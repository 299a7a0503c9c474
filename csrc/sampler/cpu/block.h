// 64 logits at once, and which of them a prefix of the order holds.
#pragma once

#include "common/vector.h"
#include "sampler/noise.h"
#include "sampler/order.h"

namespace tokenrace {

constexpr int kBlockVectors = kBlockSize / kLanes;

constexpr int32_t round_up(int32_t count, int32_t step) { return (count + step - 1) / step * step; }

// A token's place in its block's word of a mask.
inline uint64_t bit_of(uint32_t id) { return uint64_t{1} << (id % kBlockSize); }

struct Block {
  union {
    Floats at[kBlockVectors];
    float logits[kBlockSize];
  };

  template <class Element>
  static TOKENRACE_INLINE Block from(const Element* logits) {
    Block block;
    for (int i = 0; i < kBlockVectors; ++i) block.at[i] = load(logits + i * kLanes);
    return block;
  }

  // -inf wherever the bit is clear.
  TOKENRACE_INLINE Block only(uint64_t bits) const {
    Block block;
    for (int i = 0; i < kBlockVectors; ++i) block.at[i] = pick(bits, i, at[i], splat(-INFINITY));
    return block;
  }

  // Four chains at once, since each step waits for the one before.
  TOKENRACE_INLINE Floats lane_maxima() const {
    Floats maxima[4] = {at[0], at[1], at[2], at[3]};
    for (int i = 4; i < kBlockVectors; ++i) maxima[i % 4] = larger(maxima[i % 4], at[i]);
    return larger(larger(maxima[0], maxima[1]), larger(maxima[2], maxima[3]));
  }

  // Scaled down, no sum of finite logits overflows, so only a NaN or +inf makes it NaN or +inf.
  TOKENRACE_INLINE Floats scaled_sum() const {
    Floats sum = splat(1.0f);
    for (Floats x : at) sum = multiply_add(x, splat(0x1p-40f), sum);
    return sum;
  }

  // Bit j is set where test(vector, its index) sets the bit of logit j.
  template <class Test>
  TOKENRACE_INLINE uint64_t where(const Test& test) const {
    uint64_t bits = 0;
    for (int i = 0; i < kBlockVectors; ++i) bits |= uint64_t{test(at[i], i)} << (i * kLanes);
    return bits;
  }

  TOKENRACE_INLINE uint64_t within(float least, float most) const {
    return where([&](Floats x, int) TOKENRACE_INLINE_LAMBDA {
      return at_least(x, splat(least)) & at_least(splat(most), x);
    });
  }
};

// A prefix of the order as a plain threshold: the least logit that it holds, for any id.
class Threshold {
 public:
  explicit Threshold(Prefix prefix)
      : end_(prefix.end),
        with_ties_(prefix.logit),
        past_ties_(nextafterf(prefix.logit, INFINITY)) {}

  TOKENRACE_INLINE Floats for_ids(Ints ids) const {
    return ids < end_ ? splat(with_ties_) : splat(past_ties_);
  }

  // For one lane, such as the first, of each of kLanes blocks.
  TOKENRACE_INLINE Floats for_blocks(int32_t first, int32_t lane = 0) const {
    return for_ids((first + lane_numbers()) * kBlockSize + lane);
  }

 private:
  int32_t end_;
  float with_ties_, past_ties_;
};

}  // namespace tokenrace
