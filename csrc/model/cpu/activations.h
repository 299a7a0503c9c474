// The activations. Each keeps a NaN, so that a bad row reaches the sampler as one.
#pragma once

#include "model/cpu/lanes.h"
#include "model/cpu/step.h"

namespace tokenrace::model {

// It loses a NaN, so its callers multiply it by its argument.
TOKENRACE_INLINE Floats sigmoid(Floats x) {
  const Floats small = exp2_nonpositive(magnitude(x) * -kLog2E);
  return (x < 0 ? small : splat(1)) / (1 + small);
}

// The tanh form, by (1 + tanh(y)) / 2 = sigmoid(2 y).
TOKENRACE_INLINE Floats gelu(Floats x) {
  return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x));
}

// cap * tanh(x / cap).
TOKENRACE_INLINE Floats capped(Floats x, float cap) {
  return cap * (2 * sigmoid(x * (2 / cap)) - 1) + x * 0;
}

TOKENRACE_INLINE Floats activated(int64_t activation, Floats x) {
  if (activation == kGelu) return gelu(x);
  if (activation == kSilu) return x * sigmoid(x);
  return activation == kSigmoid ? sigmoid(x) + x * 0 : x;
}

TOKENRACE_INLINE Floats gated(int64_t activation, Floats gate, Floats value) {
  if (activation == kSwiglu) return gate * sigmoid(gate) * value;
  if (activation == kGeglu) return gelu(gate) * value;
  const Floats limit = splat(7);  // this and 1.702 are in engine/modeling/ops.py too
  gate = gate > limit ? limit : gate;
  value = value > limit ? limit : value < -limit ? -limit : value;
  return gate * sigmoid(1.702f * gate) * (value + 1);
}

}  // namespace tokenrace::model
