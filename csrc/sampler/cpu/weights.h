// The weights of many tokens at once.
#pragma once

#include "common/vector.h"

namespace tokenrace {

class Weights {
 public:
  Weights(float max, float temperature) : max_(max), scale_(1.44269504f / temperature) {}

  TOKENRACE_INLINE Floats log2_of(Floats logits) const { return (logits - max_) * scale_; }
  TOKENRACE_INLINE Floats of(Floats logits) const { return exp2_nonpositive(log2_of(logits)); }

 private:
  float max_, scale_;
};

}  // namespace tokenrace
