// One row as the caller gave it, read where it lies.
#pragma once

#include <algorithm>
#include <type_traits>
#include <vector>

#include "sampler/call.h"
#include "sampler/cpu/block.h"

namespace tokenrace {

template <class Element>
class Logits {
 public:
  explicit Logits(const SampleCall& call)
      : call_(call), whole_blocks_(call.vocab_size / kBlockSize) {}

  // A partial last block is copied, so that no load reads padding or leaves the tensor.
  void open(int64_t row) {
    const int32_t size = call_.vocab_size;
    logits_ = static_cast<const Element*>(call_.logits) + row * call_.row_stride;
    if (call_.column_stride != 1) {
      gathered_.resize(size);
      for (int32_t id = 0; id < size; ++id) gathered_[id] = logits_[id * call_.column_stride];
      logits_ = gathered_.data();
    }
    std::fill_n(last_block_, kBlockSize, minus_infinity());
    std::copy(logits_ + whole_blocks_ * kBlockSize, logits_ + size, last_block_);
  }

  TOKENRACE_INLINE Block block(int32_t b) const {
    return Block::from(b < whole_blocks_ ? logits_ + b * kBlockSize : last_block_);
  }

  TOKENRACE_INLINE float at(int32_t id) const { return to_float(logits_[id]); }

  // The one pass over the whole row. It stores the maximum of each visible(block, its number), then
  // -inf up to a multiple of kLanes, and tells whether all logits, hidden ones too, are legal.
  // meanwhile() runs for every kLanes blocks, in the time that the pass would wait for memory.
  template <class Visible, class Meanwhile>
  bool scan(float* maxima, const Visible& visible, const Meanwhile& meanwhile) const {
    Floats sum{};
    const auto lane_maxima = [&](const Block& block, int32_t b) TOKENRACE_INLINE_LAMBDA {
      sum += block.scaled_sum();
      return visible(block, b).lane_maxima();
    };
    int32_t first = 0;
    for (const Element* logits = logits_; first + kLanes <= whole_blocks_; first += kLanes) {
      store(maxima + first, largest_of_each([&](int i) TOKENRACE_INLINE_LAMBDA {
              prefetch_ahead(logits + i * kBlockSize);
              return lane_maxima(Block::from(logits + i * kBlockSize), first + i);
            }));
      logits += kLanes * kBlockSize;
      meanwhile();
    }
    if (first < blocks()) meanwhile();
    for (int32_t b = first; b < round_up(blocks(), kLanes); ++b) {
      maxima[b] = b < blocks() ? largest_lane(lane_maxima(block(b), b)) : -INFINITY;
    }
    return sum_of_lanes<float>(sum) < INFINITY;
  }

  int32_t blocks() const { return round_up(call_.vocab_size, kBlockSize) / kBlockSize; }

 private:
  // Asks for the block 8 KiB on. A prefetch never faults, so it may point past the tensor.
  static TOKENRACE_INLINE void prefetch_ahead(const Element* block) {
    const uintptr_t ahead = reinterpret_cast<uintptr_t>(block) + 8192;
    for (size_t line = 0; line < kBlockSize * sizeof(Element); line += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead + line));
    }
    asm volatile("" ::: "memory");  // or GCC gathers many blocks' prefetches, and the burst stalls
  }

  static Element minus_infinity() {
    if constexpr (std::is_same_v<Element, float>) return -INFINITY;
    return static_cast<Element>(std::is_same_v<Element, Float16> ? 0xFC00 : 0xFF80);
  }

  const SampleCall& call_;
  const int32_t whole_blocks_;
  const Element* logits_ = nullptr;
  Element last_block_[kBlockSize];
  std::vector<Element> gathered_;  // the row, if its logits are not adjacent
};

}  // namespace tokenrace
