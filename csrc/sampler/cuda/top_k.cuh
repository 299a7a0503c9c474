// Finds the k-th token by a radix select on keys, first among the blocks and then in those left.
#pragma once

#include "sampler/cuda/row.cuh"

namespace tokenrace {

struct Bin {
  uint32_t digit;
  uint32_t above;   // the keys in higher bins
  uint32_t inside;  // 0 if the histogram has too few keys
};

// The bin of the k-th largest key. Each warp finds it for itself; lane 0 has the highest bins.
TOKENRACE_DEVICE Bin bin_of(uint32_t k, const uint32_t* histogram) {
  constexpr int kPerLane = kBins / kWarpSize;
  const int top = kBins - 1 - ThreadBlock::lane() * kPerLane;
  uint32_t own = 0;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) own += histogram[top - i];
  uint32_t through = own;
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const uint32_t earlier = __shfl_up_sync(kWholeWarp, through, distance);
    if (ThreadBlock::lane() >= distance) through += earlier;
  }

  Bin bin{};
  uint32_t above = through - own;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const uint32_t inside = histogram[top - i];
    if (above < k && k <= above + inside) bin = {static_cast<uint32_t>(top - i), above, inside};
    above += inside;
  }
  const uint32_t finders = __ballot_sync(kWholeWarp, bin.inside != 0);
  const int finder = finders == 0 ? 0 : __ffs(static_cast<int>(finders)) - 1;
  return {__shfl_sync(kWholeWarp, bin.digit, finder), __shfl_sync(kWholeWarp, bin.above, finder),
          __shfl_sync(kWholeWarp, bin.inside, finder)};
}

// A threshold that exactly k keys reach, or 0 if there are fewer. for_each_key(count) must share
// the keys out among the threads. Keys are distinct, so the last digit settles it at the latest.
template <class ForEachKey>
TOKENRACE_DEVICE Key select(ThreadBlock& threads, uint32_t k, const ForEachKey& for_each_key) {
  uint32_t* histogram = threads.shared.header().histogram;
  Key digits = 0;
#pragma unroll 1
  for (int shift = kKeyBits - 8;; shift -= 8) {
    ThreadBlock::for_each(kBins, [&](int i) { histogram[i] = 0; });
    __syncthreads();
    for_each_key([&](Key key) {
      if (key >> shift >> 8 == digits) atomicAdd(&histogram[key >> shift & 0xFF], 1u);
    });
    __syncthreads();
    const Bin bin = bin_of(k, histogram);
    __syncthreads();
    if (bin.inside == 0) return 0;
    digits = digits << 8 | bin.digit;
    k -= bin.above;
    if (k == bin.inside || shift == 0) return digits << shift;
  }
}

// The first k tokens, or all finite ones if they are fewer or k is 0.
TOKENRACE_DEVICE Key top_k_prefix(const Row& row, int32_t k) {
  Key bound = all_finite();
  if (k == 0 || k >= row.size()) return bound;

  // k blocks that reach a key hold k tokens that do, so the search can skip all other blocks.
  if (k <= row.blocks()) {
    bound =
        Larger()(bound, select(row.threads, k, [&](const auto& count) {
                   ThreadBlock::for_each(row.blocks(), [&](int32_t b) { count(row.at_least(b)); });
                 }));
  }
  const int32_t shortlisted = row.shortlist(bound);
  return Larger()(bound, select(row.threads, k, [&](const auto& count) {
                    row.for_each_group(
                        shortlisted, bound, [&](const Group& group, int32_t first, uint32_t bits) {
                          for_each_bit(bits,
                                       [&](int i) { count(key_of(group.get(i), first + i)); });
                        });
                  }));
}

}  // namespace tokenrace
