// The exponential race: the token with the largest weight / noise wins. No token scores more than
// its block's largest weight over its block's least noise, so nearly all blocks stay closed.
#pragma once

#include "sampler/cuda/row.cuh"

namespace tokenrace {

class Race {
 public:
  // Draws the noise of the blocks that can take part. The thread that stores a block's is the one
  // that reads it next.
  TOKENRACE_DEVICE Race(const Row& row, const RowInput& input, Key prefix)
      : row_(row), input_(input) {
    const int32_t id = id_of(row.first());
    first_entry_ = entry(row.max(), id, noise().of_token(id, noise().of_block(id / kBlockSize)));
    ThreadBlock::for_each(row.blocks(), [&](int32_t b) {
      if (row.at_most(b) < prefix) return;
      const BlockNoise own = noise().of_block(b);
      row.threads.shared.floors()[b] = own.floor;
      row.threads.shared.leaders()[b] = static_cast<uint8_t>(own.leader);
    });
  }

  // The best of a prefix that holds the first token. Starting from that, it always has an answer.
  TOKENRACE_DEVICE Key winner(Key prefix) const {
    Key best = row_.threads.largest(best_leader(prefix));
    const float pace = value_of(best);
    const int32_t shortlisted =
        row_.threads.shortlist([&](int32_t b) { return is_hopeful(b, prefix, pace); });
    row_.for_each_group(shortlisted, prefix, [&](const Group& group, int32_t first, uint32_t bits) {
      const BlockNoise block = noise_of(first / kBlockSize);
      const float least = least_gap(pace, block);
      bits &= group.where([&](float x, int) { return x - row_.max() >= least; });
      for_each_bit(bits, [&](int i) {
        best = Larger()(best, entry(group.get(i), first + i, noise().of_token(first + i, block)));
      });
    });
    const int32_t id = id_of(row_.threads.largest(best));
    return key_of(row_.logit(id), id);
  }

 private:
  TOKENRACE_DEVICE Noise noise() const { return {input_.settings().key, input_.position()}; }

  TOKENRACE_DEVICE BlockNoise noise_of(int32_t b) const {
    return {row_.threads.shared.floors()[b], row_.threads.shared.leaders()[b]};
  }

  // A key by score, so that the largest wins, and the lowest id among equals.
  TOKENRACE_DEVICE Key entry(float logit, int32_t id, float noise) const {
    return key_of(weight(logit, row_.max(), input_.settings().temperature) / noise, id);
  }

  // The least logit - max with which a token of the block reaches this score, less a margin.
  TOKENRACE_DEVICE float least_gap(float score, BlockNoise block) const {
    return (logf(score * block.floor) - 0.001f) * input_.settings().temperature;
  }

  TOKENRACE_DEVICE bool is_hopeful(int32_t b, Key prefix, float score) const {
    return row_.at_most(b) >= prefix &&
           row_.max_of(b) - row_.max() >= least_gap(score, noise_of(b));
  }

  // Sets the pace. In a peaked row the first token scores about as well as the winner. In a flat
  // one some leader does, and a leader costs one load, since its noise is its block's floor.
  TOKENRACE_DEVICE Key best_leader(Key prefix) const {
    Key best = first_entry_;
    ThreadBlock::for_each(row_.blocks(), [&](int32_t b) {
      if (!is_hopeful(b, prefix, value_of(best))) return;
      const int32_t id = b * kBlockSize + noise_of(b).leader;
      const float logit = row_.logit(id);
      if (key_of(logit, id) >= prefix) best = Larger()(best, entry(logit, id, noise_of(b).floor));
    });
    return best;
  }

  const Row& row_;
  const RowInput& input_;
  Key first_entry_;
};

}  // namespace tokenrace
