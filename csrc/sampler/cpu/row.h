// One row of logits after masks, bias and penalties, seen as blocks of 64 with a maximum each.
#pragma once

#include <vector>

#include "sampler/cpu/adjustments.h"
#include "sampler/cpu/logits.h"

namespace tokenrace {

// One thread reuses one Row, so memory follows the vocabulary and not the number of rows.
template <class Element>
class Row {
 public:
  explicit Row(const SampleCall& call)
      : logits_(call), maxima_(round_up(logits_.blocks(), kLanes)) {}

  // Steps 1 to 4 of the contract. The other members hold only after kOk.
  // Logits::scan calls `meanwhile`.
  template <class Meanwhile>
  Status open(const RowInput& input, const Meanwhile& meanwhile) {
    logits_.open(input.row);
    is_adjusted_ = adjustments_.mark(input, logits_.blocks());
    const auto all = [](const Block& block, int32_t) TOKENRACE_INLINE_LAMBDA { return block; };
    const auto untouched = [&](const Block& block, int32_t b) TOKENRACE_INLINE_LAMBDA {
      return block.only(adjustments_.untouched(b));
    };
    float* maxima = maxima_.data();
    const bool is_legal = is_adjusted_ ? logits_.scan(maxima, untouched, meanwhile)
                                       : logits_.scan(maxima, all, meanwhile);
    if (!is_legal) return kBadLogits;
    if (is_adjusted_) adjustments_.edit(input, logits_, maxima);

    Floats largest = splat(-INFINITY);
    for (int32_t b = 0; b < padded_blocks(); b += kLanes) {
      largest = larger(largest, load(maxima + b));
    }
    max_ = largest_lane(largest);
    return max_ == -INFINITY ? kNoCandidate : kOk;
  }

  int32_t padded_blocks() const { return static_cast<int32_t>(maxima_.size()); }
  float max() const { return max_; }

  // The maxima of kLanes blocks from `first` on; -inf past the last block.
  TOKENRACE_INLINE Floats maxima(int32_t first) const { return load(&maxima_[first]); }

  TOKENRACE_INLINE Block block(int32_t b) const {
    return is_adjusted_ ? adjustments_.apply(logits_.block(b), b) : logits_.block(b);
  }

  // The ids of vector i of block b.
  TOKENRACE_INLINE Ints ids(int32_t b, int i) const {
    return b * kBlockSize + i * kLanes + lane_numbers();
  }

  // Visits, in order, every block that has a token in the prefix, and at most one that has none.
  template <class Visit>
  TOKENRACE_INLINE void for_each_block(const Threshold& prefix, const Visit& visit) const {
    for (int32_t b = 0; b < padded_blocks(); b += kLanes) {
      const uint32_t reached = at_least(maxima(b), prefix.for_blocks(b));
      for_each_bit(reached, [&](int lane) { visit(block(b + lane), b + lane); });
    }
  }

  Token token(int32_t id) const { return {block(id / kBlockSize).logits[id % kBlockSize], id}; }

  // The first token of the order.
  Token first() const {
    int32_t b = 0;
    while (at_least(maxima(b), splat(max_)) == 0) b += kLanes;
    b += __builtin_ctz(at_least(maxima(b), splat(max_)));
    return {max_, b * kBlockSize + __builtin_ctzll(block(b).within(max_, max_))};
  }

 private:
  Logits<Element> logits_;
  Adjustments adjustments_;
  bool is_adjusted_ = false;
  std::vector<float> maxima_;
  float max_ = 0;
};

}  // namespace tokenrace
