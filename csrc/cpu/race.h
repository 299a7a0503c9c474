// The exponential race: the token with the largest weight / noise wins. No token scores more than
// its block's largest weight over its block's least noise, so nearly all blocks stay closed.
#pragma once

#include <vector>

#include "cpu/row.h"
#include "cpu/weights.h"

namespace tokenrace {

template <class Element>
class Race {
 public:
  explicit Race(const Row<Element>& row) : row_(row), bounds_(row.padded_blocks()) {}

  // Bounds every block's score. exponential(r) exceeds r / 2^32, so this needs no logarithm.
  void start(Noise noise, float temperature) {
    noise_ = noise;
    temperature_ = temperature;
    const Weights weights(row_.max(), temperature);
    for (int32_t b = 0; b < row_.padded_blocks(); b += kLanes) {
      const Floats uniform = __builtin_convertvector(Ints(floor_bits(b) >> 1), Floats) + 0.25f;
      const Floats least_noise = uniform * (0x1p-31f / kBlockSize);
      store(&bounds_[b], weights.of(row_.maxima(b)) * kSlack / least_noise);
    }
  }

  // The best of `first` and the prefix. Starting from a real token, it always has an answer.
  Token winner(Token first, Prefix prefix) {
    best_ = first;
    best_score_ = 1 / noise_.of_token(first.id, noise_.of_block(first.id / kBlockSize));
    const Threshold kept(prefix);
    for (int32_t b = 0; b < row_.padded_blocks(); b += kLanes) {
      const uint32_t hopeful = at_least(load(&bounds_[b]), splat(best_score_)) &
                               at_least(row_.maxima(b), kept.for_ids(b * kBlockSize, kBlockSize));
      for_each_bit(hopeful, [&](int lane) {
        if (bounds_[b + lane] >= best_score_) open(b + lane, kept);
      });
    }
    return best_;
  }

 private:
  // The bits behind the floors of kLanes blocks. Products need 64-bit lanes, so the even and the
  // odd blocks go separately.
  TOKENRACE_INLINE Unsigneds floor_bits(int32_t first) const {
    if constexpr (kLanes == 4) {  // two products at a time lose to scalar code
      uint32_t bits[kLanes];
      for (int i = 0; i < kLanes; ++i) bits[i] = noise_.block_bits<uint32_t>(first + i).at[0];
      return load_as<Unsigneds>(bits);
    }
    const Longs blocks = Longs(first + lane_numbers());
    const Longs even = noise_.block_bits<Longs, LowProduct>(blocks).at[0];
    const Longs odd = noise_.block_bits<Longs, LowProduct>(blocks >> 32).at[0];
    return Unsigneds((even & 0xFFFFFFFF) | odd << 32);
  }

  // Vectors only rule tokens out. Scores are scalar, and so the same on every instruction set.
  void open(int32_t b, const Threshold& kept) {
    const BlockNoise block_noise = noise_.of_block(b);
    const Weights weights(row_.max(), temperature_);
    const Block logits = row_.block(b);
    for (int i = 0; i < kBlockVectors; ++i) {
      const int32_t first_id = b * kBlockSize + i * kLanes;
      const Floats limits = weights.of(logits.at[i]) * (kSlack / block_noise.floor);
      const uint32_t hopeful =
          at_least(limits, splat(best_score_)) & at_least(logits.at[i], kept.for_ids(first_id));
      for_each_bit(hopeful, [&](int lane) {
        if (limits[lane] >= best_score_) enter({logits.at[i][lane], first_id + lane}, block_noise);
      });
    }
  }

  void enter(Token token, BlockNoise block_noise) {
    const float score =
        weight(token.logit, row_.max(), temperature_) / noise_.of_token(token.id, block_noise);
    if (score > best_score_) {
      best_ = token;
      best_score_ = score;
    }
  }

  const Row<Element>& row_;
  std::vector<float> bounds_;
  Noise noise_{};
  float temperature_ = 1;
  Token best_{};
  float best_score_ = 0;
};

}  // namespace tokenrace
