// The exponential race: the token with the largest weight / noise wins. No token scores more than
// its block's largest weight over its block's least noise, so nearly all blocks stay closed.
//
// Vectors only rule tokens out, by bounds on log2(score). Scores themselves are scalar, and so the
// same on every instruction set.
#pragma once

#include <vector>

#include "sampler/cpu/noise_bounds.h"
#include "sampler/cpu/row.h"
#include "sampler/cpu/shortlist.h"
#include "sampler/cpu/weights.h"

namespace tokenrace {

class Race {
 public:
  explicit Race(int32_t blocks) : log2_floors_(blocks) {}

  void open(Noise noise) {
    noise_ = noise;
    drawn_ = 0;
  }

  // Bounds the noise of the next kLanes blocks. A race draws whatever has not been drawn ahead.
  TOKENRACE_INLINE void draw_floors() {
    const Floats least = least_noise_of_blocks(noise_, drawn_ + lane_numbers());
    store(&log2_floors_[drawn_], log2_at_most(least));
    drawn_ += kLanes;
  }

  void start(Token first, float temperature) {
    temperature_ = temperature;
    first_ = {first, 1 / noise_of(first.id)};
  }

  // The best of the first token and the prefix. Starting from a real token, it always has an
  // answer.
  Token winner(const Shortlist& tokens, Prefix prefix) {
    take_lead(first_);
    judge(tokens, Threshold(prefix));
    return best_.token;
  }

  template <class Element>
  Token winner(const Row<Element>& row, Prefix prefix) {
    const Threshold kept(prefix);
    const Weights weights(row.max(), temperature_);
    while (drawn_ < row.padded_blocks()) draw_floors();
    take_lead(first_);
    entrants_.clear();
    for (int32_t b = 0; b < row.padded_blocks(); b += kLanes) {
      const Floats bounds = weights.log2_of(row.maxima(b)) - load(&log2_floors_[b]);
      const uint32_t hopeful =
          at_least(bounds, splat(pace_)) & at_least(row.maxima(b), kept.for_blocks(b));
      for_each_bit(hopeful, [&](int lane) {
        const Block block = row.block(b + lane);
        const Floats least = splat(pace_ + log2_floors_[b + lane]);
        entrants_.add(block, b + lane, block.where([&](Floats logits, int i) {
          return at_least(weights.log2_of(logits), least) &
                 at_least(logits, kept.for_ids(row.ids(b + lane, i)));
        }));
        if (entrants_.size() >= kHeat) judge_entrants(kept);
      });
    }
    judge_entrants(kept);
    return best_.token;
  }

 private:
  static constexpr int32_t kHeat = 16;  // entrants that wait to have their noise drawn together

  struct Entry {
    Token token;
    float score;
  };

  void judge_entrants(const Threshold& kept) {
    entrants_.pad();
    judge(entrants_, kept);
    entrants_.clear();
  }

  void judge(const Shortlist& tokens, const Threshold& kept) {
    const Weights weights(first_.token.logit, temperature_);
    tokens.for_each_block(kept, [&](const Block& block, int32_t b) {
      for (int i = 0; i < kBlockVectors; ++i) {
        const Ints ids = tokens.ids(b, i);
        const uint32_t inside = at_least(block.at[i], kept.for_ids(ids));
        if (inside == 0) continue;
        const Floats bounds =
            weights.log2_of(block.at[i]) - log2_at_most(least_noise_of_tokens(noise_, ids));
        for_each_bit(inside & at_least(bounds, splat(pace_)), [&](int lane) {
          if (bounds[lane] >= pace_) enter({block.at[i][lane], ids[lane]});
        });
      }
    });
  }

  void enter(Token token) {
    if (token.id == first_.token.id) return;
    const float score = weight(token.logit, first_.token.logit, temperature_) / noise_of(token.id);
    if (score > best_.score) take_lead({token, score});
  }

  void take_lead(Entry entry) {
    best_ = entry;
    pace_ = log2f(entry.score) - 0.001f;  // far more than the bounds' rounding
  }

  float noise_of(int32_t id) const { return noise_.of_token(id, noise_.of_block(id / kBlockSize)); }

  Noise noise_;
  float temperature_;
  Entry first_, best_;
  float pace_;  // a bound below this cannot beat the best
  std::vector<float> log2_floors_;
  int32_t drawn_;  // the blocks that have a floor
  Shortlist entrants_;
};

}  // namespace tokenrace
