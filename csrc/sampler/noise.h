// A token's Exp(1) noise, a pure function of (key, position, token id). See docs/sampling.md.
#pragma once

#include "common/qualifiers.h"
#include "common/standard.h"

namespace tokenrace {

constexpr int kBlockSize = 64;

template <class Word>
struct Words {
  Word at[4];
};

struct WideProduct {
  TOKENRACE_SHARED uint64_t operator()(uint32_t a, uint32_t b) const { return uint64_t{a} * b; }
};

// Philox4x32-10. A Word may be wider than 32 bits, or a vector, if Product reads its low 32 alone.
template <class Word = uint32_t, class Product = WideProduct>
TOKENRACE_SHARED Words<Word> philox(Words<Word> counter, uint64_t key) {
  uint32_t key_low = static_cast<uint32_t>(key);
  uint32_t key_high = static_cast<uint32_t>(key >> 32);
  for (int round = 0; round < 10; ++round) {
    const auto first = Product()(counter.at[0], 0xD2511F53);
    const auto second = Product()(counter.at[2], 0xCD9E8D57);
    counter = {{Word(second >> 32) ^ counter.at[1] ^ key_low, Word(second),
                Word(first >> 32) ^ counter.at[3] ^ key_high, Word(first)}};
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

enum Stream : uint32_t { kOfBlocks = 0, kOfTokens = 1 };

struct Noise {
  uint64_t key;
  uint32_t position;

  template <class Word, class Product = WideProduct>
  TOKENRACE_SHARED Words<Word> bits(Word index, Stream stream) const {
    return philox<Word, Product>({{index, Word{} + position, Word{} + uint32_t{stream}, Word{}}},
                                 key);
  }

  TOKENRACE_SHARED BlockNoise of_block(int32_t block) const {
    const auto own = bits<uint32_t>(block, kOfBlocks);
    return {exponential(own.at[0]) / kBlockSize, static_cast<int32_t>(own.at[1] % kBlockSize)};
  }

  TOKENRACE_SHARED float of_token(int32_t id, BlockNoise block) const {
    if (id % kBlockSize == block.leader) return block.floor;
    const auto four = bits<uint32_t>(id / 4, kOfTokens);
    // On a GPU, an index that is not a constant would move the words from registers to memory.
    const uint32_t even = id & 2 ? four.at[2] : four.at[0], odd = id & 2 ? four.at[3] : four.at[1];
    return block.floor + exponential(id & 1 ? odd : even);
  }
};

}  // namespace tokenrace
