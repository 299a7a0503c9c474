// The tokens that top_p keeps out of those that top_k kept.
#pragma once

#include "sampler/cuda/row.cuh"

namespace tokenrace {

// Sums are in units of 2^-40, which neither overflow nor lose 1e-7 of a total that is at least 1.
TOKENRACE_DEVICE Wide in_units(float weight) { return __float2ull_rn(weight * 0x1p40f); }

class Nucleus {
 public:
  TOKENRACE_DEVICE Nucleus(const Row& row, const RowSettings& settings, Key top_k)
      : row_(row), settings_(settings), top_k_(top_k) {}

  TOKENRACE_DEVICE bool holds(Key token) {
    if (settings_.top_p == 1 || token == row_.first()) return true;
    const double weight_before = weigh(token + 1);
    if (total_ == 0) {
      // Most winners pass against a part of the total, which spares a second pass over the row.
      const double part = weight_before + weigh_maxima_from(token);
      if (weight_before * kSlack < settings_.top_p * part) return true;
      total_ = weigh(top_k_);
    }
    return weight_before < settings_.top_p * total_;
  }

 private:
  TOKENRACE_DEVICE float weight_of(float logit) const {
    return exp2f((logit - row_.max()) * (1.44269504f / settings_.temperature));
  }

  TOKENRACE_DEVICE double weigh(Key prefix) const {
    Wide own = 0;
    const int32_t shortlisted = row_.shortlist(prefix);
    row_.for_each_group(shortlisted, prefix, [&](const Group& group, int32_t, uint32_t bits) {
      float sum = 0;
#pragma unroll
      for (int i = 0; i < kGroupSize; ++i) sum += bits >> i & 1 ? weight_of(group.at[i]) : 0;
      own += in_units(sum);
    });
    return static_cast<double>(row_.threads.sum(own));
  }

  // The weight of the block maxima that are surely within top_k, and surely not before this token.
  TOKENRACE_DEVICE double weigh_maxima_from(Key token) const {
    Wide own = 0;
    ThreadBlock::for_each(row_.blocks(), [&](int32_t b) {
      if (row_.at_least(b) < top_k_ || row_.at_most(b) > token) return;
      own += in_units(weight_of(row_.max_of(b)));
    });
    return static_cast<double>(row_.threads.sum(own));
  }

  const Row& row_;
  const RowSettings& settings_;
  const Key top_k_;
  double total_ = 0;  // 0 until it is needed
};

}  // namespace tokenrace
