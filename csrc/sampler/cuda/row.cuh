// One row of logits after masks, bias and penalties, seen as blocks of 64 with a maximum each.
#pragma once

#include "sampler/cuda/adjustments.cuh"
#include "sampler/cuda/keys.cuh"
#include "sampler/cuda/logits.cuh"

namespace tokenrace {

class Row {
 public:
  TOKENRACE_DEVICE Row(const RowInput& input, ThreadBlock& threads)
      : threads(threads), input_(input), logits_(input), adjustments_(input, threads.shared) {}

  // The one pass over the whole row. In a small batch, several thread blocks each take a part.
  // True for the one that ends last, which alone goes on.
  TOKENRACE_DEVICE bool scan(int part, int parts) {
    if (parts > 1 && !adjustments_.has_entries()) return scan_together(part, parts);
    if (part > 0) return false;
    adjustments_.collect();
    store_maxima(threads.shared.maxima(), 0, 1);
    __syncthreads();
    return true;
  }

  // Steps 1 and 4 of the contract. The other members hold only after kOk.
  TOKENRACE_DEVICE Status open() {
    Key best_block = 0;
    ThreadBlock::for_each(blocks(),
                          [&](int32_t b) { best_block = Larger()(best_block, at_most(b)); });
    best_block = threads.largest(best_block);
    if (value_of(best_block) == INFINITY) return kBadLogits;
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
  // A multiprocessor must keep many loads in flight: 64 KiB of float32.
  static constexpr int kGroupsAtOnce = 4;
  static constexpr uint32_t kTicket = 4;  // above every status

  TOKENRACE_DEVICE Group adjusted(Group group, int32_t first) const {
    if (first < size()) adjustments_.apply(group, first);
    return group;
  }

  // A block with a bad logit gets +inf.
  TOKENRACE_DEVICE void store_maxima(float* maxima, int part, int parts) const {
    const int32_t step = ThreadBlock::size() * kGroupSize, round = kGroupsAtOnce * step;
#pragma unroll 1
    for (int32_t start = part * round; start < size(); start += parts * round) {
      const int32_t own = start + ThreadBlock::rank() * kGroupSize;
      Logits::Fetched fetched[kGroupsAtOnce];
#pragma unroll
      for (int i = 0; i < kGroupsAtOnce; ++i) fetched[i] = logits_.fetch(own + i * step);
#pragma unroll
      for (int i = 0; i < kGroupsAtOnce; ++i) {
        const int32_t first = own + i * step, b = first / kBlockSize;
        const Group raw = logits_.widen(fetched[i]);
        bool is_legal = true;
#pragma unroll
        for (float x : raw.at) is_legal &= x < INFINITY;
        const float max = adjusted(raw, first).max();
        const float of_block = across_lanes<kBlockGroups>(is_legal ? max : INFINITY, Larger());
        if (first % kBlockSize == 0 && b < blocks()) maxima[b] = of_block;
      }
    }
  }

  // The maxima meet in the scratch. Each warp then takes a ticket from the row's status, which is
  // kUnwritten before every call, and so needs no clearing.
  TOKENRACE_DEVICE bool scan_together(int part, int parts) {
    float* maxima = reinterpret_cast<float*>(input_.scratch());
    store_maxima(maxima, part, parts);
    __threadfence();
    __syncwarp();
    auto* counter = reinterpret_cast<uint32_t*>(input_.call.status + input_.row);
    const uint32_t ticket = ThreadBlock::lane() == 0 ? atomicAdd(counter, kTicket) : 0;
    const uint32_t warps = parts * ThreadBlock::size() / kWarpSize;
    if (threads.largest(ticket) != kUnwritten + (warps - 1) * kTicket) return false;
    __threadfence();
    // `open` gives each thread these same blocks, and its barrier shows them to the others.
#pragma unroll 4
    for (int32_t b = ThreadBlock::rank(); b < blocks(); b += ThreadBlock::size()) {
      threads.shared.maxima()[b] = __ldcg(maxima + b);
    }
    return true;
  }

  // Each warp reads the best block for itself, which is quicker than a barrier.
  TOKENRACE_DEVICE Key first_from(int32_t start) const {
    const int32_t low = start + ThreadBlock::lane(), high = low + kWarpSize;
    const Key own = Larger()(key_of(logit(low), low), key_of(logit(high), high));
    return across_lanes<kWarpSize>(own, Larger());
  }

  const RowInput& input_;
  const Logits logits_;
  const Adjustments adjustments_;
  Key first_ = 0;
};

}  // namespace tokenrace
