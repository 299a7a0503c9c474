// One row of logits after masks, bias and penalties, seen as blocks of 64 with a maximum each.
// The row is read where it lies. Only the blocks that a bias, ban or penalty touches are copied.
#pragma once

#include <algorithm>
#include <type_traits>
#include <vector>

#include "common/adjust.h"
#include "common/call.h"
#include "common/noise.h"
#include "common/order.h"
#include "cpu/vector.h"

namespace tokenrace {

constexpr int kBlockVectors = kBlockSize / kLanes;

struct Block {
  Floats at[kBlockVectors];

  // Four chains at once, since each step waits for the one before.
  TOKENRACE_INLINE Floats lane_maxima() const {
    Floats maxima[4] = {at[0], at[1], at[2], at[3]};
    for (int i = 4; i < kBlockVectors; ++i) maxima[i % 4] = larger(maxima[i % 4], at[i]);
    return larger(larger(maxima[0], maxima[1]), larger(maxima[2], maxima[3]));
  }

  // Scaled down, no sum of finite logits overflows, so only a NaN or +inf makes it NaN or +inf.
  TOKENRACE_INLINE Floats scaled_sum() const {
    Floats sum = splat(1.0f);
    for (Floats x : at) sum = multiply_add(x, splat(0x1p-40f), sum);
    return sum;
  }
};

// A prefix of the order as a plain threshold: the least logit that it holds, for any id.
class Threshold {
 public:
  explicit Threshold(Prefix prefix)
      : end_(prefix.end),
        with_ties_(prefix.logit),
        past_ties_(nextafterf(prefix.logit, INFINITY)) {}

  TOKENRACE_INLINE Floats for_ids(int32_t first, int32_t step = 1) const {
    return first + step * lane_numbers() < end_ ? splat(with_ties_) : splat(past_ties_);
  }

 private:
  int32_t end_;
  float with_ties_, past_ties_;
};

// One thread reuses one Row, so memory follows the vocabulary and not the number of rows.
template <class Element>
class Row {
 public:
  explicit Row(const SampleCall& call)
      : call_(call),
        blocks_((call.vocab_size + kBlockSize - 1) / kBlockSize),
        maxima_((blocks_ + kLanes - 1) / kLanes * kLanes),
        patch_of_(blocks_, kNoPatch) {}

  // Steps 1 to 4 of the contract. The other members hold only after kOk.
  Status open(int64_t row) {
    find_logits(row);
    combine_masks(row);
    if (!scan()) return kBadLogits;
    adjust(row);
    Floats largest = splat(-INFINITY);
    for (int32_t b = 0; b < padded_blocks(); b += kLanes) largest = larger(largest, maxima(b));
    max_ = largest_lane(largest);
    return max_ == -INFINITY ? kNoCandidate : kOk;
  }

  int32_t padded_blocks() const { return static_cast<int32_t>(maxima_.size()); }
  float max() const { return max_; }

  // The maxima of kLanes blocks from `first` on; -inf past the last block.
  TOKENRACE_INLINE Floats maxima(int32_t first) const { return load(&maxima_[first]); }

  TOKENRACE_INLINE Block block(int32_t b) const {
    if (patch_of_[b] != kNoPatch) return load_block(patches_[patch_of_[b]].logits);
    return masked(load_block(raw(b)), b);
  }

  // Visits, in order, every block that has a token in the prefix, and at most one that has none.
  template <class Visit>
  TOKENRACE_INLINE void for_each_block(const Threshold& prefix, const Visit& visit) const {
    for (int32_t b = 0; b < padded_blocks(); b += kLanes) {
      const uint32_t reached = at_least(maxima(b), prefix.for_ids(b * kBlockSize, kBlockSize));
      for_each_bit(reached, [&](int lane) { visit(b + lane); });
    }
  }

  // Bit i is set if token i of block b is in the prefix.
  TOKENRACE_INLINE uint64_t members(int32_t b, const Threshold& prefix) const {
    const Block logits = block(b);
    uint64_t bits = 0;
    for (int i = 0; i < kBlockVectors; ++i) {
      const Floats least = prefix.for_ids(b * kBlockSize + i * kLanes);
      bits |= uint64_t{at_least(logits.at[i], least)} << (i * kLanes);
    }
    return bits;
  }

  // The first token of the order.
  Token first() const {
    int32_t b = 0;
    while (at_least(maxima(b), splat(max_)) == 0) b += kLanes;
    b += __builtin_ctz(at_least(maxima(b), splat(max_)));
    return {max_, b * kBlockSize + __builtin_ctzll(members(b, Threshold({max_})))};
  }

 private:
  static constexpr int32_t kNoPatch = -1;

  // A block's own copy, which bans, bias and penalties may write to.
  struct alignas(64) Patch {
    float logits[kBlockSize];
    int32_t counts[kBlockSize];  // of each token in the output
    uint64_t unpenalized;        // the tokens of the history that still await their penalty
    int32_t block;
    Patch() {}  // left uninitialised: patch() fills it
  };

  template <class From>
  static TOKENRACE_INLINE Block load_block(const From* from) {
    Block block;
    for (int i = 0; i < kBlockVectors; ++i) block.at[i] = load(from + i * kLanes);
    return block;
  }

  // Asks for the block 8 KiB on. A prefetch never faults, so it may point past the tensor.
  static TOKENRACE_INLINE void prefetch_ahead(const Element* block) {
    const uintptr_t ahead = reinterpret_cast<uintptr_t>(block) + 8192;
    for (size_t line = 0; line < kBlockSize * sizeof(Element); line += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead + line));
    }
  }

  static Element minus_infinity() {
    if constexpr (std::is_same_v<Element, float>) return -INFINITY;
    return static_cast<Element>(std::is_same_v<Element, Float16> ? 0xFC00 : 0xFF80);
  }

  TOKENRACE_INLINE const Element* raw(int32_t b) const {
    return b < call_.vocab_size / kBlockSize ? logits_ + int64_t{b} * kBlockSize : last_block_;
  }

  TOKENRACE_INLINE Block masked(Block block, int32_t b) const {
    if (allowed_.empty()) return block;
    for (int i = 0; i < kBlockVectors; ++i) {
      const int32_t bits = static_cast<int32_t>(allowed_[b] >> (i * kLanes));
      const Ints is_allowed = ((Ints{} + bits) >> lane_numbers() & 1) != 0;
      block.at[i] = is_allowed ? block.at[i] : splat(-INFINITY);
    }
    return block;
  }

  // A partial last block is copied, so that no load reads padding or leaves the tensor.
  void find_logits(int64_t row) {
    const int32_t size = call_.vocab_size;
    logits_ = static_cast<const Element*>(call_.logits) + row * call_.row_stride;
    if (call_.column_stride != 1) {
      gathered_.resize(size);
      for (int32_t id = 0; id < size; ++id) gathered_[id] = logits_[id * call_.column_stride];
      logits_ = gathered_.data();
    }
    std::fill_n(last_block_, kBlockSize, minus_infinity());
    std::copy(logits_ + size / kBlockSize * kBlockSize, logits_ + size, last_block_);
  }

  // allowed_token_ids and the caller's bitmask become one word a block, or none if neither is set.
  void combine_masks(int64_t row) {
    const Span ids = call_.settings[row].allowed;
    allowed_.clear();
    if (ids.length == 0 && call_.bitmask == nullptr) return;
    allowed_.assign(blocks_, ids.length == 0 ? ~uint64_t{0} : 0);
    for (int32_t i = 0; i < ids.length; ++i) {
      const int32_t id = call_.listed_ids[ids.start + i];
      allowed_[id / kBlockSize] |= bit_of(id);
    }
    if (call_.bitmask == nullptr) return;
    const uint32_t* words = call_.bitmask + row * call_.bitmask_stride;
    for (int32_t b = 0; b < blocks_; ++b) {
      const uint64_t upper = b * kBlockSize + 32 < call_.vocab_size ? words[2 * b + 1] : 0;
      allowed_[b] &= upper << 32 | words[2 * b];
    }
  }

  // The one pass over the whole row: each block's maximum, and whether all logits are legal.
  bool scan() {
    Floats sum{};
    for (int32_t first = 0; first < blocks_; first += kLanes) {
      Floats lane_maxima[kLanes];
      const int count = std::min(kLanes, blocks_ - first);
      for (int i = 0; i < count; ++i) {
        prefetch_ahead(raw(first + i));
        const Block block = load_block(raw(first + i));
        sum += block.scaled_sum();
        lane_maxima[i] = masked(block, first + i).lane_maxima();
      }
      std::fill(lane_maxima + count, lane_maxima + kLanes, splat(-INFINITY));
      store(&maxima_[first], largest_of_each(lane_maxima));
    }
    return sum_of_lanes<float>(sum) < INFINITY;
  }

  void adjust(int64_t row) {
    for (const Patch& old : patches_) patch_of_[old.block] = kNoPatch;
    patches_.clear();
    const RowSettings& settings = call_.settings[row];
    ban(settings.banned);
    if (call_.output_lengths[row] < settings.min_tokens) ban(settings.held_back);
    for (int32_t i = 0; i < settings.biased.length; ++i) {
      float& x = logit(call_.listed_ids[settings.biased.start + i]);
      x = add_bias(x, call_.biases[settings.first_bias + i]);
    }
    if (has_penalty(settings)) apply_penalties(row);
    refresh_maxima();
  }

  void ban(Span ids) {
    for (int32_t i = 0; i < ids.length; ++i) logit(call_.listed_ids[ids.start + i]) = -INFINITY;
  }

  void apply_penalties(int64_t row) {
    const RowSettings& settings = call_.settings[row];
    const int32_t* history = call_.history + row * call_.history_stride;
    const int64_t prompt = call_.prompt_lengths[row];
    const int64_t length = prompt + call_.output_lengths[row];
    // Only the repetition penalty looks at the prompt.
    const int64_t start = settings.repetition_penalty == 1 ? prompt : 0;
    patches_.reserve(std::min<int64_t>(blocks_, patches_.size() + length - start));
    for (int64_t i = start; i < length; ++i) {
      Patch& seen = patch(history[i] / kBlockSize);
      seen.unpenalized |= bit_of(history[i]);
      seen.counts[history[i] % kBlockSize] += i >= prompt;
    }
    for (Patch& seen : patches_) {
      for_each_bit(seen.unpenalized, [&](int lane) {
        seen.logits[lane] = penalize(seen.logits[lane], seen.counts[lane], settings);
      });
    }
  }

  void refresh_maxima() {
    const int count = static_cast<int>(patches_.size());
    for (int first = 0; first < count; first += kLanes) {
      Floats lane_maxima[kLanes];
      for (int i = 0; i < kLanes; ++i) {
        lane_maxima[i] = load_block(patches_[std::min(first + i, count - 1)].logits).lane_maxima();
      }
      const Floats maxima = largest_of_each(lane_maxima);
      for (int i = 0; i < std::min(kLanes, count - first); ++i) {
        maxima_[patches_[first + i].block] = maxima[i];
      }
    }
  }

  static uint64_t bit_of(int32_t id) { return uint64_t{1} << (id % kBlockSize); }

  float& logit(int32_t id) { return patch(id / kBlockSize).logits[id % kBlockSize]; }

  TOKENRACE_INLINE Patch& patch(int32_t b) {
    if (patch_of_[b] == kNoPatch) {
      const Block logits = block(b);
      patch_of_[b] = static_cast<int32_t>(patches_.size());
      Patch& fresh = patches_.emplace_back();
      for (int i = 0; i < kBlockVectors; ++i) {
        store(fresh.logits + i * kLanes, logits.at[i]);
      }
      std::fill_n(fresh.counts, kBlockSize, 0);
      fresh.unpenalized = 0;
      fresh.block = b;
    }
    return patches_[patch_of_[b]];
  }

  const SampleCall& call_;
  const int32_t blocks_;
  const Element* logits_ = nullptr;
  Element last_block_[kBlockSize];
  std::vector<Element> gathered_;  // the row, if its logits are not adjacent
  std::vector<uint64_t> allowed_;
  std::vector<float> maxima_;
  std::vector<int32_t> patch_of_;
  std::vector<Patch> patches_;
  float max_ = 0;
};

}  // namespace tokenrace
