// Lower bounds on the noise of kLanes blocks or tokens at once. exponential(r) exceeds
// (r + 0.5) / 2^32, so they need no logarithm.
#pragma once

#include "common/vector.h"
#include "sampler/noise.h"

namespace tokenrace {

// Noise::bits for each lane. Products need 64-bit lanes, so the even and the odd go separately.
TOKENRACE_INLINE Words<Unsigneds> lane_bits(Noise noise, Ints indices, Stream stream) {
  Words<Unsigneds> bits{};
  if constexpr (kLanes == 4) {  // two products at a time lose to scalar code
    for (int lane = 0; lane < kLanes; ++lane) {
      const auto own = noise.bits<uint32_t>(indices[lane], stream);
      for (int i = 0; i < 4; ++i) bits.at[i][lane] = own.at[i];
    }
  } else {
    const auto even = noise.bits<Longs, LowProduct>(Longs(indices), stream);
    const auto odd = noise.bits<Longs, LowProduct>(Longs(indices) >> 32, stream);
    for (int i = 0; i < 4; ++i) bits.at[i] = Unsigneds((even.at[i] & 0xFFFFFFFF) | odd.at[i] << 32);
  }
  return bits;
}

TOKENRACE_INLINE Floats least_exponential(Unsigneds bits) {
  return (__builtin_convertvector(Ints(bits >> 1), Floats) + 0.25f) * 0x1p-31f;
}

TOKENRACE_INLINE Floats least_noise_of_blocks(Noise noise, Ints blocks) {
  return least_exponential(lane_bits(noise, blocks, kOfBlocks).at[0]) * (1.0f / kBlockSize);
}

TOKENRACE_INLINE Floats least_noise_of_tokens(Noise noise, Ints ids) {
  const auto block = lane_bits(noise, ids / kBlockSize, kOfBlocks);
  const auto four = lane_bits(noise, ids / 4, kOfTokens);
  const Unsigneds even = (ids & 2) != 0 ? four.at[2] : four.at[0];
  const Unsigneds odd = (ids & 2) != 0 ? four.at[3] : four.at[1];
  const Floats own = least_exponential((ids & 1) != 0 ? odd : even);
  const Floats floor = least_exponential(block.at[0]) * (1.0f / kBlockSize);
  return (Unsigneds(ids) ^ block.at[1]) % kBlockSize == 0 ? floor : floor + own;
}

}  // namespace tokenrace
