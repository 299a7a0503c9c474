// One layer of the paged KV cache. In a block, each head has its values as [token][size], and then
// its keys as [size][token].
#pragma once

#include "model/cpu/lanes.h"
#include "model/cpu/step.h"

namespace tokenrace::model {

template <class Element>
struct KvBlocks {
  KvBlocks(const Step& step, const Pass& pass)
      : step(step),
        pass(pass),
        blocks(step.window ? pass.window_blocks : pass.blocks),
        key_size(step.size),
        value_size(step.out.width / (step.in.width / key_size)) {}

  const int64_t* table_of(int64_t chunk) const {
    return pass.block_tables + blocks.table_starts[chunk];
  }
  Element* values_in(int64_t block, int64_t head) const {
    return static_cast<Element*>(blocks.first) + block * blocks.stride + step.cache_offset +
           head * kCacheBlockSize * (value_size + key_size);
  }
  Element* keys_in(int64_t block, int64_t head) const {
    return values_in(block, head) + kCacheBlockSize * value_size;
  }

  // Stores a token's key and value.
  void keep(int64_t row, int64_t head) const {
    const int64_t block = blocks.slot_mapping[row] / kCacheBlockSize,
                  token = blocks.slot_mapping[row] % kCacheBlockSize;
    const float* value = pass.at(step.values, row) + head * value_size;
    Element* to = values_in(block, head) + token * value_size;
    for (int64_t i = 0; i < value_size; ++i) to[i] = rounded<Element>(value[i]);
    const float* key = pass.at(step.keys, row) + head * key_size;
    to = keys_in(block, head) + token;
    for (int64_t i = 0; i < key_size; ++i) to[i * kCacheBlockSize] = rounded<Element>(key[i]);
  }

  const Step& step;
  const Pass& pass;
  const Blocks& blocks;
  const int64_t key_size, value_size;
};

}  // namespace tokenrace::model
