// What masks, bias and penalties do to a row: two bits a token, and the new logits of the few
// tokens that a bias or penalty edits. Those lie in the order of their ids, so counting bits finds
// one.
#pragma once

#include <algorithm>
#include <vector>

#include "sampler/adjust.h"
#include "sampler/call.h"
#include "sampler/cpu/block.h"

namespace tokenrace {

class Adjustments {
 public:
  // Notes which tokens are masked and which are edited, and tells whether any may be.
  bool mark(const RowInput& input, int32_t blocks) {
    const RowSettings& settings = input.settings();
    const History history = penalized(input);
    if (!input.lists_ids() && input.call.bitmask == nullptr && history.start == history.end) {
      return false;
    }

    allowed_.assign(blocks, settings.allowed.length == 0 ? ~uint64_t{0} : 0);
    for_each_id(input, settings.allowed, [&](uint32_t id, int) { add(allowed_, id); });
    const auto ban = [&](uint32_t id, int) { allowed_[id / kBlockSize] &= ~bit_of(id); };
    for_each_id(input, settings.banned, ban);
    for_each_id(input, input.held_back(), ban);
    if (input.call.bitmask != nullptr) apply_bitmask(input);

    edited_.assign(blocks, 0);
    for_each_id(input, settings.biased, [&](uint32_t id, int) { add(edited_, id); });
    for (int64_t i = history.start; i < history.end; ++i) add(edited_, history.ids[i]);
    return true;
  }

  // The tokens of a block that keep the caller's logit.
  TOKENRACE_INLINE uint64_t untouched(int32_t b) const { return allowed_[b] & ~edited_[b]; }

  // Computes the edited logits, and raises the maxima of the untouched ones to include them.
  template <class Logits>
  void edit(const RowInput& input, const Logits& logits, float* maxima) {
    const RowSettings settings = input.settings();  // a copy, which no store below can alias
    const History history = penalized(input);
    if (settings.biased.length == 0 && history.start == history.end) return;
    make_room();
    const auto masked = [&](uint32_t id) {
      return allowed_[id / kBlockSize] & bit_of(id) ? logits.at(id) : -INFINITY;
    };

    const int64_t output_start = input.output_start();
    for (int64_t i = history.start; i < history.end; ++i) {
      const int32_t id = history.ids[i];
      Edit& edit = edit_of(id);
      edit = {id, masked(id), std::max(edit.count, 0) + (i >= output_start)};
    }
    for_each_id(input, settings.biased, [&](int32_t id, int i) {
      Edit& edit = edit_of(id);
      edit = {id, add_bias(masked(id), input.call.biases[settings.first_bias + i]), edit.count};
    });
    for (Edit& edit : edits_) {
      if (edit.count != kUnseen) edit.logit = penalize(edit.logit, edit.count, settings);
      float& max = maxima[static_cast<uint32_t>(edit.id) / kBlockSize];
      max = std::max(max, edit.logit);
    }
  }

  TOKENRACE_INLINE Block apply(const Block& given, int32_t b) const {
    Block block = given.only(allowed_[b]);
    if (edited_[b] == 0) return block;
    const Edit* edit = &edits_[first_edit_[b]];
    for_each_bit(edited_[b], [&](int lane) { block.logits[lane] = edit++->logit; });
    return block;
  }

 private:
  static constexpr int32_t kUnseen = -1;

  struct Edit {
    int32_t id;
    float logit;
    int32_t count;  // in the output; kUnseen if the token is only biased
  };

  struct History {
    const int32_t* ids;
    int64_t start, end;
  };

  static History penalized(const RowInput& input) {
    if (!has_penalty(input.settings())) return {};
    return {input.history(), input.history_start(), input.history_end()};
  }

  template <class Visit>
  static TOKENRACE_INLINE void for_each_id(const RowInput& input, Span ids, const Visit& visit) {
    for (int32_t i = 0; i < ids.length; ++i) visit(input.call.listed_ids[ids.start + i], i);
  }

  static TOKENRACE_INLINE void add(std::vector<uint64_t>& mask, uint32_t id) {
    mask[id / kBlockSize] |= bit_of(id);
  }

  void apply_bitmask(const RowInput& input) {
    const uint32_t* words = input.call.bitmask + input.row * input.call.bitmask_stride;
    const int32_t count = round_up(input.call.vocab_size, 32) / 32;
    for (int32_t b = 0; b < count / 2; ++b) {
      allowed_[b] &= uint64_t{words[2 * b + 1]} << 32 | words[2 * b];
    }
    if (count % 2 == 1) allowed_.back() &= words[count - 1];
  }

  void make_room() {
    first_edit_.resize(edited_.size());
    int32_t count = 0;
    for (size_t b = 0; b < edited_.size(); ++b) {
      first_edit_[b] = count;
      count += __builtin_popcountll(edited_[b]);
    }
    edits_.assign(count, {0, 0, kUnseen});
  }

  TOKENRACE_INLINE Edit& edit_of(uint32_t id) {
    const uint32_t b = id / kBlockSize;
    return edits_[first_edit_[b] + __builtin_popcountll(edited_[b] & (bit_of(id) - 1))];
  }

  std::vector<uint64_t> allowed_, edited_;  // a word for each block
  std::vector<int32_t> first_edit_;         // of each block
  std::vector<Edit> edits_;
};

}  // namespace tokenrace
