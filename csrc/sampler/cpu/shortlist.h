// Some tokens of a row, packed side by side in the order of their ids. It reads as a small Row
// does.
#pragma once

#include "sampler/cpu/block.h"

namespace tokenrace {

class Shortlist {
 public:
  static constexpr int32_t kRoom = 4096;

  Shortlist() {}  // the arrays stay uninitialised, since most rows use little of them

  // Takes every token that lies in [least, most], or returns false if they are too many.
  template <class Row>
  bool fill(const Row& row, float least, float most) {
    clear();
    row.for_each_block(Threshold({least}), [&](const Block& block, int32_t b) {
      if (size_ <= kRoom) add(block, b, block.within(least, most));
    });
    if (size_ > kRoom) return false;
    pad();
    return true;
  }

  void clear() { size_ = 0; }
  int32_t size() const { return size_; }

  // Takes the tokens of block b whose bits are set. The size must be at most kRoom.
  TOKENRACE_INLINE void add(const Block& block, int32_t b, uint64_t bits) {
    int32_t size = size_;
    for_each_bit(bits, [&](int lane) {
      logits_[size] = block.logits[lane];
      ids_[size++] = b * kBlockSize + lane;
    });
    size_ = size;
  }

  // Completes the last block with tokens that no prefix holds. Reading needs this.
  TOKENRACE_INLINE void pad() {
    for (int i = 0; i < kBlockSize; i += kLanes) store(logits_ + size_ + i, splat(-INFINITY));
    std::memset(ids_ + size_, 0, kBlockSize * sizeof(int32_t));
  }

  TOKENRACE_INLINE Ints ids(int32_t b, int i) const {
    return load_as<Ints>(ids_ + b * kBlockSize + i * kLanes);
  }

  template <class Visit>
  TOKENRACE_INLINE void for_each_block(const Threshold&, const Visit& visit) const {
    for (int32_t b = 0; b * kBlockSize < size_; ++b)
      visit(Block::from(logits_ + b * kBlockSize), b);
  }

 private:
  alignas(64) float logits_[kRoom + kBlockSize];
  alignas(64) int32_t ids_[kRoom + kBlockSize];
  int32_t size_ = 0;
};

}  // namespace tokenrace
