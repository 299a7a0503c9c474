// The order of sampler/order.h as integers: an earlier token has a larger key, and no two are
// equal. A prefix of the order is then just its least key.
#pragma once

#include "sampler/cuda/thread_block.cuh"
#include "sampler/order.h"

namespace tokenrace {

using Key = Wide;

constexpr int kIdBits = 24;
constexpr int kKeyBits = 32 + kIdBits;
constexpr int32_t kLastId = (1 << kIdBits) - 1;

TOKENRACE_DEVICE Key key_of(float value, int32_t id) {
  const uint32_t bits = __float_as_uint(value == 0 ? 0.0f : value);  // -0.0 equals 0.0
  const uint32_t rank = bits >> 31 ? ~bits : bits | 0x80000000u;
  return Key{rank} << kIdBits | static_cast<uint32_t>(kLastId - id);
}

TOKENRACE_DEVICE int32_t id_of(Key key) { return kLastId - static_cast<int32_t>(key & kLastId); }

TOKENRACE_DEVICE float value_of(Key key) {
  const uint32_t rank = static_cast<uint32_t>(key >> kIdBits);
  return __uint_as_float(rank >> 31 ? rank & 0x7FFFFFFFu : ~rank);
}

// The prefix of all tokens that reach this logit.
TOKENRACE_DEVICE Key reaching(float logit) { return key_of(logit, kLastId); }

TOKENRACE_DEVICE Key all_finite() { return reaching(-FLT_MAX); }

}  // namespace tokenrace
