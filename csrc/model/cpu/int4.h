// Rounds 32 weights to a Q4_0 block. A lane tries one scale, and nothing is fused, so every build
// gives the same codes.
#pragma once

#include "model/cpu/byte_inputs.h"
#include "model/cpu/ggml_types.h"

namespace tokenrace::model {

// From -8 to 7, also for a NaN.
TOKENRACE_INLINE Floats nearest_int4(Floats x) {
  constexpr float kRounder = 0x1.8p23f;
  return smaller(larger(x, splat(-8)), splat(7)) + kRounder - kRounder;
}

// For weights whose largest is 1. It tries a few values for that one, and fits a scale to the
// codes of each. Errors in large weights harm a model more, and so count for more.
inline float best_int4_scale(const float (&weights)[Q4_0::kSize]) {
  constexpr int kTrials = 8;
  constexpr float kValuesOfOne[16] = {-8, -8.4f, -7.7f, -7.4f, -7, -8.8f, 7, 7.3f};
  float importance[Q4_0::kSize], best_scale = 0, best_gain = 0;
  for (int i = 0; i < Q4_0::kSize; ++i) importance[i] = weights[i] * weights[i] + 0.2f;
  for (int first = 0; first < kTrials; first += kLanes) {
    Floats products{}, squares{};
    for (int i = 0; i < Q4_0::kSize; ++i) {
      const Floats value = nearest_int4(weights[i] * load(kValuesOfOne + first));
      products += value * importance[i] * weights[i], squares += value * importance[i] * value;
    }
    const Floats scales = products / squares, gains = scales * products;  // by which errors fall
    for (int lane = 0; lane < std::min(kLanes, kTrials); ++lane) {
      best_scale = gains[lane] > best_gain ? scales[lane] : best_scale;
      best_gain = std::max(best_gain, gains[lane]);
    }
  }
  return best_scale;
}

// A weight that is not finite makes the scale NaN.
inline void round_to_int4(const Floats (&weights)[Q4_0::kSize / kLanes], Q4_0::Fields& to) {
  const float reach = reach_of(weights);
  uint32_t is_positive = 0;
  for (const Floats each : weights) is_positive |= at_least(each, splat(reach));
  const float peak = is_positive ? reach : -reach;
  float relative[Q4_0::kSize];
  for (int i = 0; i < Q4_0::kSize; i += kLanes) store(relative + i, weights[i / kLanes] / peak);
  to.scales[0] = rounded<Float16>(best_int4_scale(relative) * peak);
  for (int i = 0; i < Q4_0::kSize; i += kLanes) {
    const Floats values = nearest_int4(weights[i / kLanes] / to_float(to.scales[0]));
    const LaneBytes codes = bytes_of(__builtin_convertvector(values, Ints) + Q4_0::kZero);
    std::memcpy(to.codes + i, &codes, kLanes);
  }
}

}  // namespace tokenrace::model
