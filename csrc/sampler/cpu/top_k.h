// Finds where the k-th token lies by bisecting on its logit. Counting is pure vector work, needs
// no memory and does not mind ties, so one method serves k = 2 and k = 100,000.
#pragma once

#include <algorithm>
#include <type_traits>

#include "sampler/cpu/shortlist.h"

namespace tokenrace {

// How some logits lie about a pivot.
class Split {
 public:
  explicit Split(float pivot) : pivot_(pivot) {}

  TOKENRACE_INLINE void add(Floats x) {
    const Ints reaches = x >= pivot_;
    counts_ -= reaches;
    above_ = smaller(above_, reaches ? x : splat(INFINITY));
    below_ = larger(below_, reaches ? splat(-INFINITY) : x);
  }

  int32_t reached() const { return sum_of_lanes<int32_t>(counts_); }
  float least_reached() const { return -largest_lane(-above_); }
  float most_missed() const { return largest_lane(below_); }

 private:
  float pivot_;
  Ints counts_{};
  Floats above_ = splat(INFINITY), below_ = splat(-INFINITY);
};

// The float that has as many floats between it and `low` as between it and `high`. It exceeds low.
inline float halfway(float low, float high) {
  // Maps a float's bits to an integer that sorts as the float does. It is its own inverse.
  const auto flip = [](int32_t bits) { return bits < 0 ? bits ^ INT32_MAX : bits; };
  low += 0.0f;  // -0.0 would be followed by its equal
  const int64_t from = flip(load_as<int32_t>(&low)), to = flip(load_as<int32_t>(&high));
  const int32_t bits = flip(static_cast<int32_t>(from + (to - from + 1) / 2));
  return load_as<float>(&bits);
}

// Where the k-th largest value lies. If fewer than k are finite, `high` may sink below `low`.
struct Bracket {
  float low, high;
  int32_t reached = INT32_MAX;  // the values that reach low, if they have been counted
  int32_t above = 0;            // the values above high
};

// Narrows it to one logit, to `enough` values, or until exactly k reach its low end.
// add_from(least, split) must add at least the values that reach `least`. Both ends move on to real
// values, so ties end the search early. It takes 32 splits at most.
template <class AddFrom>
Bracket bisect(Bracket now, int32_t k, int32_t enough, const AddFrom& add_from) {
  while (now.low < now.high && now.reached != k && now.reached - now.above > enough) {
    Split split(halfway(now.low, now.high));
    add_from(now.low, split);
    const int32_t count = split.reached();
    now = count < k ? Bracket{now.low, split.most_missed(), now.reached, count}
                    : Bracket{split.least_reached(), now.high, count, now.above};
  }
  return now;
}

// A logit that k tokens reach and, in most rows, not many more; or the least finite one. If k
// groups of blocks reach a logit, so do k tokens.
template <class Row>
float top_k_bound(const Row& row, int32_t k) {
  constexpr int32_t kMostGroups = Shortlist::kRoom;
  if (k > std::min(row.padded_blocks(), kMostGroups)) return -FLT_MAX;
  const int32_t vectors =
      std::min({round_up(4 * k, kLanes), row.padded_blocks(), kMostGroups}) / kLanes;
  Floats groups[kMostGroups / kLanes];
  for (int32_t i = 0; i < vectors; ++i) {
    Floats largest = splat(-INFINITY);
    for (int32_t b = i * kLanes; b < row.padded_blocks(); b += vectors * kLanes) {
      largest = larger(largest, row.maxima(b));
    }
    groups[i] = largest;
  }
  const auto add_groups = [&](float, Split& split) TOKENRACE_INLINE_LAMBDA {
    for (int32_t i = 0; i < vectors; ++i) split.add(groups[i]);
  };
  return bisect({-FLT_MAX, row.max()}, k, k / 4, add_groups).low;
}

// The tokens above `logit`, and as many at it as there are places, lowest id first.
template <class Tokens>
Prefix with_ties(const Tokens& tokens, float logit, int32_t places) {
  Prefix prefix{logit};
  tokens.for_each_block(Threshold(prefix), [&](const Block& block, int32_t b) {
    if (places <= 0) return;
    uint64_t ties = block.within(logit, logit);
    const int32_t count = __builtin_popcountll(ties);
    if (count >= places) {
      for (int32_t i = 1; i < places; ++i) ties &= ties - 1;
      const int lane = __builtin_ctzll(ties);
      prefix.end = tokens.ids(b, lane / kLanes)[lane % kLanes] + 1;
    }
    places -= count;
  });
  return prefix;
}

// The first k tokens of a Row or a Shortlist, or all finite ones if they are fewer.
template <class Tokens>
Prefix top_k_prefix(const Tokens& tokens, int32_t k, Bracket start) {
  constexpr bool kIsRow = !std::is_same_v<Tokens, Shortlist>;
  const auto add_from = [&](float least, Split& split) TOKENRACE_INLINE_LAMBDA {
    const auto add = [&](const Block& block, int32_t) TOKENRACE_INLINE_LAMBDA {
      for (Floats x : block.at) split.add(x);
    };
    tokens.for_each_block(Threshold({least}), add);
  };
  const auto [low, high, reached, above] =
      bisect(start, k, kIsRow ? Shortlist::kRoom : 0, add_from);
  if (reached == k || high < low) return {low};
  if constexpr (kIsRow) {
    Shortlist rest;
    if (low < high && rest.fill(tokens, low, high))
      return top_k_prefix(rest, k - above, {low, high});
  }
  return with_ties(tokens, low, k - above);
}

}  // namespace tokenrace
