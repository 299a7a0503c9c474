// Bias and penalties for one logit. Each operation is rounded on its own: compile this with
// -ffp-contract=off, or with --fmad=false under NVRTC.
#pragma once

#include "common/qualifiers.h"
#include "common/standard.h"
#include "sampler/call.h"

namespace tokenrace {

TOKENRACE_SHARED float clamp_finite(float x) {
  return x > FLT_MAX ? FLT_MAX : (x < -FLT_MAX ? -FLT_MAX : x);
}

TOKENRACE_SHARED bool has_penalty(const RowSettings& row) {
  return row.repetition_penalty != 1 || row.frequency_penalty != 0 || row.presence_penalty != 0;
}

TOKENRACE_SHARED float add_bias(float x, float bias) {
  return x == -INFINITY ? x : clamp_finite(x + bias);
}

// For a token of the prompt or output, which the output holds `count` times.
TOKENRACE_SHARED float penalize(float x, int32_t count, const RowSettings& row) {
  if (x == -INFINITY) return x;
  x = clamp_finite(x < 0 ? x * row.repetition_penalty : x / row.repetition_penalty);
  if (count == 0) return x;
  const float loss = static_cast<float>(count) * row.frequency_penalty + row.presence_penalty;
  return clamp_finite(x - loss);
}

}  // namespace tokenrace
