// A token's Exp(1) noise, a pure function of (key, position, token id). See docs/sampling.md.
#pragma once

#include <cmath>
#include <cstdint>

#include "common/qualifiers.h"

namespace tokenrace {

constexpr int kBlockSize = 64;

struct Words {
  uint32_t at[4];
};

// Philox4x32-10.
TOKENRACE_SHARED Words philox(Words counter, uint64_t key) {
  uint32_t key_low = static_cast<uint32_t>(key);
  uint32_t key_high = static_cast<uint32_t>(key >> 32);
  for (int round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t{0xD2511F53} * counter.at[0];
    const uint64_t second = uint64_t{0xCD9E8D57} * counter.at[2];
    counter = {{static_cast<uint32_t>(second >> 32) ^ counter.at[1] ^ key_low,
                static_cast<uint32_t>(second),
                static_cast<uint32_t>(first >> 32) ^ counter.at[3] ^ key_high,
                static_cast<uint32_t>(first)}};
    key_low += 0x9E3779B9;
    key_high += 0xBB67AE85;
  }
  return counter;
}

// -log(1 - u), where u = (bits + 0.5) / 2^32. Near the top u would round to 1 in float32, so the
// upper half computes 1 - u from the complement of the bits.
TOKENRACE_SHARED float exponential(uint32_t bits) {
  if (bits < 0x80000000u) return -log1pf(-(static_cast<float>(bits) + 0.5f) * 0x1p-32f);
  return -logf((static_cast<float>(~bits) + 0.5f) * 0x1p-32f);
}

// The least noise among a block's tokens, and the lane that has it.
struct BlockNoise {
  float floor;
  int32_t leader;
};

struct Noise {
  uint64_t key;
  uint32_t position;

  TOKENRACE_SHARED Words block_bits(uint32_t block) const {
    return philox({{block, position, 0, 0}}, key);
  }

  TOKENRACE_SHARED BlockNoise of_block(int32_t block) const {
    const Words bits = block_bits(block);
    return {exponential(bits.at[0]) / kBlockSize, static_cast<int32_t>(bits.at[1] % kBlockSize)};
  }

  TOKENRACE_SHARED float of_token(int32_t id, BlockNoise block) const {
    if (id % kBlockSize == block.leader) return block.floor;
    const Words bits = philox({{static_cast<uint32_t>(id / 4), position, 1, 0}}, key);
    return block.floor + exponential(bits.at[id % 4]);
  }
};

}  // namespace tokenrace
