// The latest tokens of all texts. Each links to the next of its own text.
#pragma once

#include <cstdint>

namespace tokenrace {

using Token = uint32_t;
using Position = uint32_t;  // counts the tokens added, and wraps; 0 is none

// The tokens of context in each chain. Each text has a first chain of its own, so that other texts
// cannot crowd out its prompt.
constexpr int kChains = 5;
constexpr int kContexts[kChains] = {1, 8, 4, 2, 1};

constexpr uint64_t mix(uint64_t x) {
  x = (x + 1) * 0x9e3779b97f4a7c15;
  x = (x ^ x >> 32) * 0xd6e8feb86659fd93;
  return x ^ x >> 32;
}

struct Node {
  uint64_t history;
  Token token;
  uint32_t text;
  Position after;  // the next token of its text, which is newer and so outlives it
  Position older[kChains];
};

struct Ring {
  const uint32_t capacity;
  Position newest;
  Node* const nodes;

  // A link that is 2^32 tokens old passes too. It leads to a real token, so only a draft suffers.
  bool holds(Position at) const { return at && newest - at < capacity; }
  Node& operator[](Position at) const { return nodes[at & (capacity - 1)]; }
  Position after(Position at) const { return holds(at) ? (*this)[at].after : 0; }
};

}  // namespace tokenrace
