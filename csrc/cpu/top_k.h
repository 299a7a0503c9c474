// Finds where the k-th token lies by bisecting on its logit. Counting is pure vector work, needs
// no memory and does not mind ties, so one method serves k = 2 and k = 100,000.
#pragma once

#include "cpu/row.h"

namespace tokenrace {

// Maps a float's bits to an integer that sorts as the float does. It is its own inverse.
inline int32_t flip_negatives(int32_t bits) { return bits < 0 ? bits ^ INT32_MAX : bits; }

// A logit in [least, most] that exactly k values reach, if there is one. Otherwise the largest that
// more than k reach, or `least`. It takes 32 counts at most.
template <class CountAtLeast>
float bisect(float least, float most, int32_t k, const CountAtLeast& count_at_least) {
  const auto to_float = [](int64_t rank) {
    const int32_t bits = flip_negatives(static_cast<int32_t>(rank));
    return load_as<float>(&bits);
  };
  int64_t low = flip_negatives(load_as<int32_t>(&least));
  int64_t high = flip_negatives(load_as<int32_t>(&most));
  while (low < high) {
    const int64_t middle = low + (high - low + 1) / 2;
    const int32_t count = count_at_least(to_float(middle));
    if (count == k) return to_float(middle);
    if (count > k) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return to_float(low);
}

template <class Element>
int32_t count_blocks(const Row<Element>& row, float least) {
  Ints counts{};
  for (int32_t b = 0; b < row.padded_blocks(); b += kLanes) counts -= row.maxima(b) >= least;
  return sum_of_lanes<int32_t>(counts);
}

template <class Element>
int32_t count_tokens(const Row<Element>& row, float least) {
  Ints counts{};
  row.for_each_block(Threshold({least}), [&](int32_t b) {
    for (Floats x : row.block(b).at) counts -= x >= least;
  });
  return sum_of_lanes<int32_t>(counts);
}

// The first k tokens, or all finite ones if they are fewer.
template <class Element>
Prefix top_k_prefix(const Row<Element>& row, int32_t k) {
  // k blocks that reach a logit hold k tokens that do, so the search can skip all other blocks.
  const float bound = bisect(-FLT_MAX, row.max(), k, [&](float x) { return count_blocks(row, x); });
  const float logit = bisect(bound, row.max(), k, [&](float x) { return count_tokens(row, x); });

  // The places that are left go to the ties with the lowest ids.
  int32_t places = k - count_tokens(row, nextafterf(logit, INFINITY));
  Prefix prefix{logit, 0};
  const Threshold with_ties({logit}), without_ties(prefix);
  row.for_each_block(with_ties, [&](int32_t b) {
    if (places <= 0) return;
    uint64_t ties = row.members(b, with_ties) & ~row.members(b, without_ties);
    for (; ties != 0 && places > 0; ties &= ties - 1, --places) {
      prefix.end = b * kBlockSize + __builtin_ctzll(ties) + 1;
    }
  });
  return prefix;
}

}  // namespace tokenrace
