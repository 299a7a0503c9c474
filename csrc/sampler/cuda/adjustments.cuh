// Steps 2 and 3 of the contract, applied whenever a logit is read. A token that the row's settings
// or history name has a bit in shared memory, and an entry in global memory, since a history can
// name more tokens than shared memory holds. No other token's entry is ever written or read.
#pragma once

#include "sampler/adjust.h"
#include "sampler/cuda/logits.cuh"

namespace tokenrace {

class Adjustments {
 public:
  TOKENRACE_DEVICE Adjustments(const RowInput& input, Shared shared)
      : input_(input),
        shared_(shared),
        has_allowed_(input.settings().allowed.length > 0),
        has_entries_(input.lists_ids() || has_penalty(input.settings())) {}

  TOKENRACE_DEVICE bool has_entries() const { return has_entries_; }

  // Flags and counts commute, so the order in which threads add them does not matter.
  TOKENRACE_DEVICE void collect() const {
    if (!has_entries_) return;
    ThreadBlock::for_each(2 * shared_.blocks, [&](int32_t word) { shared_.adjusted()[word] = 0; });
    for_each_mention([&](int32_t id, uint32_t) { entry(id) = 0; });
    __syncthreads();
    for_each_mention([&](int32_t id, uint32_t mention) {
      atomicOr(&shared_.adjusted()[id / 32], 1u << id % 32);
      mention == kInOutput ? atomicAdd(&entry(id), mention) : atomicOr(&entry(id), mention);
    });
    __syncthreads();
  }

  // `first` is below the vocabulary's size.
  TOKENRACE_DEVICE void apply(Group& group, int32_t first) const {
    if (!has_entries_ && input_.call.bitmask == nullptr) return;
    const uint32_t unmasked = unmasked_from(first);
#pragma unroll
    for (int i = 0; i < kGroupSize; ++i) group.at[i] = unmasked >> i & 1 ? group.at[i] : -INFINITY;
    for_each_bit(adjusted_from(first) & unmasked & 0xFF,
                 [&](int i) { group.set(i, by_entry(group.get(i), first + i)); });
  }

  TOKENRACE_DEVICE float apply(float logit, int32_t id) const {
    if ((unmasked_from(id) & 1) == 0) return -INFINITY;
    return adjusted_from(id) & 1 ? by_entry(logit, id) : logit;
  }

 private:
  // An entry's flags, and above them its token's count in the output.
  enum : uint32_t { kAllowed = 1, kBanned = 2, kBiased = 4, kInPrompt = 8, kInOutput = 16 };

  TOKENRACE_DEVICE uint32_t& entry(int32_t id) const { return input_.scratch()[id]; }

  // Bit i is about token id + i, up to the end of id's word.
  TOKENRACE_DEVICE uint32_t adjusted_from(int32_t id) const {
    return has_entries_ ? shared_.adjusted()[id / 32] >> id % 32 : 0;
  }
  TOKENRACE_DEVICE uint32_t unmasked_from(int32_t id) const {
    const SampleCall& call = input_.call;
    const uint32_t bits = has_allowed_ ? adjusted_from(id) : ~0u;
    if (call.bitmask == nullptr) return bits;
    return bits & call.bitmask[input_.row * call.bitmask_stride + id / 32] >> id % 32;
  }

  template <class Visit>
  TOKENRACE_DEVICE void for_each_mention(const Visit& visit) const {
    const RowSettings& settings = input_.settings();
    const auto visit_listed = [&](Span ids, uint32_t flag) {
      ThreadBlock::for_each(ids.length,
                            [&](int32_t i) { visit(input_.call.listed_ids[ids.start + i], flag); });
    };
    visit_listed(settings.allowed, kAllowed);
    visit_listed(settings.banned, kBanned);
    visit_listed(input_.held_back(), kBanned);
    visit_listed(settings.biased, kBiased);
    if (!has_penalty(settings)) return;
    const int64_t start = input_.history_start(), output_start = input_.output_start();
    ThreadBlock::for_each(input_.history_end() - start, [&](int64_t i) {
      // The host never saw the ids that were appended on the device, so they are checked here.
      const int32_t id = input_.history()[start + i];
      if (id < 0 || id >= input_.call.vocab_size) return;
      visit(id, start + i < output_start ? kInPrompt : kInOutput);
    });
  }

  TOKENRACE_DEVICE float by_entry(float logit, int32_t id) const {
    const uint32_t own = entry(id);
    if (own & kBanned || (has_allowed_ && (own & kAllowed) == 0)) return -INFINITY;
    if (own & kBiased) logit = add_bias(logit, bias_of(id));
    if (own < kInPrompt) return logit;
    return penalize(logit, static_cast<int32_t>(own / kInOutput), input_.settings());
  }

  TOKENRACE_DEVICE float bias_of(int32_t id) const {
    const RowSettings& settings = input_.settings();
    int32_t low = 0, high = settings.biased.length - 1;
    while (low < high) {
      const int32_t middle = (low + high) / 2;
      if (input_.call.listed_ids[settings.biased.start + middle] < id) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return input_.call.biases[settings.first_bias + low];
  }

  const RowInput& input_;
  const Shared shared_;
  const bool has_allowed_, has_entries_;
};

}  // namespace tokenrace
