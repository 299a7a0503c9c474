// The tokens that top_p keeps out of those that top_k kept.
#pragma once

#include <type_traits>

#include "sampler/cpu/shortlist.h"
#include "sampler/cpu/weights.h"

namespace tokenrace {

// Adds vectors of float32 up in float64.
class WideSum {
 public:
  TOKENRACE_INLINE void add(Floats x) { lanes_ += sum_of_halves(x); }

  double total() const {
    double total = 0;
    for (int lane = 0; lane < kLanes / 2; ++lane) total += lanes_[lane];
    return total;
  }

 private:
  Doubles lanes_{};
};

// Tokens is a Row, or a Shortlist that holds all that top_k kept.
template <class Tokens>
class Nucleus {
 public:
  Nucleus(const Tokens& tokens, Weights weights, Prefix top_k, double top_p)
      : tokens_(tokens), weights_(weights), top_k_(top_k), top_p_(top_p) {}

  bool holds(Token token) {
    const Threshold earlier(before(token));
    const double weight_before = weigh(earlier);
    if (total_ == 0) {
      if constexpr (!std::is_same_v<Tokens, Shortlist>) {
        // Most winners pass against a part of the total, which spares a second pass over the row.
        const double part = weight_before + weigh_maxima_after(earlier);
        if (weight_before * kSlack < top_p_ * part) return true;
      }
      total_ = weigh(top_k_);
    }
    return weight_before < top_p_ * total_;
  }

 private:
  double weigh(const Threshold& prefix) const {
    WideSum sum;
    tokens_.for_each_block(prefix, [&](const Block& block, int32_t b) TOKENRACE_INLINE_LAMBDA {
      Floats block_sum{};
      for (int i = 0; i < kBlockVectors; ++i) {
        const Floats least = prefix.for_ids(tokens_.ids(b, i));
        block_sum += block.at[i] >= least ? weights_.of(block.at[i]) : Floats{};
      }
      sum.add(block_sum);
    });
    return sum.total();
  }

  // The weight of the block maxima that are surely within top_k and surely not in `earlier`.
  double weigh_maxima_after(const Threshold& earlier) const {
    WideSum sum;
    for (int32_t b = 0; b < tokens_.padded_blocks(); b += kLanes) {
      const Floats maxima = tokens_.maxima(b);
      const Floats kept =
          maxima >= top_k_.for_blocks(b, kBlockSize - 1) ? weights_.of(maxima) : Floats{};
      sum.add(maxima < earlier.for_blocks(b) ? kept : Floats{});
    }
    return sum.total();
  }

  const Tokens& tokens_;
  const Weights weights_;
  const Threshold top_k_;
  const double top_p_;
  double total_ = 0;  // 0 until it is needed; the first token alone weighs 1
};

}  // namespace tokenrace
