// One row of logits after masks, bias and penalties, seen as blocks of 64 with a maximum each.
#pragma once

#include "sampler/cuda/adjustments.cuh"
#include "sampler/cuda/keys.cuh"
#include "sampler/cuda/logits.cuh"

namespace tokenrace {

template <Dtype kDtype>
class Row {
 public:
  TOKENRACE_DEVICE Row(const RowInput& input, ThreadBlock& threads)
      : threads(threads), input_(input), logits_(input), adjustments_(input, threads.shared) {}

  // Steps 1 to 4 of the contract. The other members hold only after kOk.
  TOKENRACE_DEVICE Status open() {
    // Only a graph that was replayed past its history's room gets here.
    if (has_penalty(input_.settings()) && input_.history_end() > input_.call.history_stride) {
      return kUnwritten;
    }
    adjustments_.collect();
    const Key best_block = threads.largest(scan());
    if (best_block == kSawBadLogit) return kBadLogits;
    if (best_block < all_finite()) return kNoCandidate;
    first_ = first_from(id_of(best_block));
    return kOk;
  }

  // The first token of the order.
  TOKENRACE_DEVICE Key first() const { return first_; }
  TOKENRACE_DEVICE float max() const { return value_of(first_); }
  TOKENRACE_DEVICE int32_t size() const { return input_.call.vocab_size; }
  TOKENRACE_DEVICE int32_t blocks() const { return threads.shared.blocks; }
  TOKENRACE_DEVICE float max_of(int32_t b) const { return threads.shared.maxima()[b]; }

  // The key of a block's best token lies between these.
  TOKENRACE_DEVICE Key at_most(int32_t b) const { return key_of(max_of(b), b * kBlockSize); }
  TOKENRACE_DEVICE Key at_least(int32_t b) const { return at_most(b) - (kBlockSize - 1); }

  TOKENRACE_DEVICE float logit(int32_t id) const {
    return id < size() ? adjustments_.apply(logits_.at(id), id) : -INFINITY;
  }

  // Every block that has a token in the prefix, and at most one that has none.
  TOKENRACE_DEVICE int32_t shortlist(Key prefix) const {
    return threads.shortlist([&](int32_t b) { return at_most(b) >= prefix; });
  }

  // Shares out the shortlisted blocks: visit(group, its first id, a bit for each in the prefix).
  template <class Visit>
  TOKENRACE_DEVICE void for_each_group(int32_t shortlisted, Key prefix, const Visit& visit) const {
    const float least = value_of(prefix);
    ThreadBlock::for_each(shortlisted * kBlockGroups, [&](int32_t index) {
      const int32_t b = threads.shared.shortlist()[index / kBlockGroups];
      const int32_t first = b * kBlockSize + index % kBlockGroups * kGroupSize;
      const Group group = adjusted(logits_.widen(logits_.fetch(first)), first);
      const int32_t last_tie = id_of(prefix) - first;
      visit(group, first, group.where([&](float x, int i) {
        return x > least || (x == least && i <= last_tie);
      }));
    });
  }

  ThreadBlock& threads;

 private:
  static constexpr Key kSawBadLogit = ~Key{0};
  // One multiprocessor reads a whole row, so it must keep many loads in flight: 64 KiB of float32.
  static constexpr int kGroupsAtOnce = 4;

  TOKENRACE_DEVICE Group adjusted(Group group, int32_t first) const {
    if (first < size()) adjustments_.apply(group, first);
    return group;
  }

  // The one pass over the whole row. Stores the maxima, and returns this thread's best at_most.
  TOKENRACE_DEVICE Key scan() const {
    const int32_t step = ThreadBlock::size() * kGroupSize;
    float best = -INFINITY;
    int32_t best_block = 0;
    bool is_legal = true;
#pragma unroll 1
    for (int32_t start = 0; start < size(); start += kGroupsAtOnce * step) {
      const int32_t own = start + ThreadBlock::rank() * kGroupSize;
      typename Logits<kDtype>::Fetched fetched[kGroupsAtOnce];
#pragma unroll
      for (int i = 0; i < kGroupsAtOnce; ++i) fetched[i] = logits_.fetch(own + i * step);
#pragma unroll
      for (int i = 0; i < kGroupsAtOnce; ++i) {
        const int32_t first = own + i * step, b = first / kBlockSize;
        const Group raw = logits_.widen(fetched[i]);
#pragma unroll
        for (float x : raw.at) is_legal &= x < INFINITY;
        const float max = across_lanes<kBlockGroups>(adjusted(raw, first).max(), Larger());
        if (first % kBlockSize == 0 && b < blocks()) threads.shared.maxima()[b] = max;
        if (max > best) best = max, best_block = b;
      }
    }
    return is_legal ? key_of(best, best_block * kBlockSize) : kSawBadLogit;
  }

  // Each warp reads the best block for itself, which is quicker than a barrier.
  TOKENRACE_DEVICE Key first_from(int32_t start) const {
    const int32_t low = start + ThreadBlock::lane(), high = low + kWarpSize;
    const Key own = Larger()(key_of(logit(low), low), key_of(logit(high), high));
    return across_lanes<kWarpSize>(own, Larger());
  }

  const RowInput& input_;
  const Logits<kDtype> logits_;
  const Adjustments adjustments_;
  Key first_ = 0;
};

}  // namespace tokenrace
