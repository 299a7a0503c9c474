// Weights of many tokens at once, and the top_p test that sums them.
#pragma once

#include "cpu/row.h"

namespace tokenrace {

// More than the relative error of a vector weight or a sum of them. A bound that is widened by it
// never changes a result.
constexpr float kSlack = 1.0001f;

class Weights {
 public:
  Weights(float max, float temperature) : max_(max), scale_(1.44269504f / temperature) {}

  TOKENRACE_INLINE Floats of(Floats logits) const {
    return exp2_nonpositive((logits - max_) * scale_);
  }

 private:
  float max_, scale_;
};

// Adds vectors of float32 up in float64.
class WideSum {
 public:
  TOKENRACE_INLINE void add(Floats x) {
    for (int lane = 0; lane < kLanes; ++lane) lanes_[lane] += x[lane];
  }
  double total() const { return sum_of_lanes<double>(lanes_); }

 private:
  double lanes_[kLanes] = {};
};

// The tokens that top_p keeps out of those that top_k kept.
template <class Element>
class Nucleus {
 public:
  Nucleus(const Row<Element>& row, Weights weights, Prefix top_k, double top_p)
      : row_(row), weights_(weights), top_k_(top_k), top_p_(top_p) {}

  bool holds(Token token) {
    const Threshold earlier(before(token));
    const double weight_before = weigh(earlier);
    if (total_ == 0) {
      // Most winners pass against a part of the total, which spares a second pass over the row.
      if (weight_before * kSlack < top_p_ * (weight_before + weigh_maxima_after(earlier))) {
        return true;
      }
      total_ = weigh(top_k_);
    }
    return weight_before < top_p_ * total_;
  }

 private:
  double weigh(const Threshold& prefix) const {
    WideSum sum;
    row_.for_each_block(prefix, [&](int32_t b) {
      const Block logits = row_.block(b);
      Floats block_sum{};
      for (int i = 0; i < kBlockVectors; ++i) {
        const Floats least = prefix.for_ids(b * kBlockSize + i * kLanes);
        block_sum += logits.at[i] >= least ? weights_.of(logits.at[i]) : Floats{};
      }
      sum.add(block_sum);
    });
    return sum.total();
  }

  // The weight of the block maxima that are surely within top_k and surely not in `earlier`.
  double weigh_maxima_after(const Threshold& earlier) const {
    WideSum sum;
    for (int32_t b = 0; b < row_.padded_blocks(); b += kLanes) {
      const Floats maxima = row_.maxima(b);
      const int32_t first_id = b * kBlockSize, last_id = first_id + kBlockSize - 1;
      const Floats kept =
          maxima >= top_k_.for_ids(last_id, kBlockSize) ? weights_.of(maxima) : Floats{};
      sum.add(maxima < earlier.for_ids(first_id, kBlockSize) ? kept : Floats{});
    }
    return sum.total();
  }

  const Row<Element>& row_;
  const Weights weights_;
  const Threshold top_k_;
  const double top_p_;
  double total_ = 0;  // 0 until it is needed; the first token alone weighs 1
};

}  // namespace tokenrace
