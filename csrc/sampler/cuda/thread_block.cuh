// The threads that sample one row, the memory that they share, and what they compute together.
// Every thread makes every call, and all get the same answer.
#pragma once

#include "sampler/noise.h"

#define TOKENRACE_DEVICE __device__ __forceinline__

namespace tokenrace {

using Wide = unsigned long long;  // what CUDA's shuffles take for 64 bits

constexpr int kWarpSize = 32;
constexpr int kMostThreads = TOKENRACE_MOST_THREADS;
constexpr unsigned kWholeWarp = 0xFFFFFFFF;
constexpr int kBins = 256;
constexpr uint32_t kMostCandidates = 256;

// A thread reads a group of adjacent logits, and adjacent threads read a block.
constexpr int kGroupSize = 8;
constexpr int kBlockGroups = kBlockSize / kGroupSize;

TOKENRACE_SHARED constexpr int32_t blocks_in(int32_t vocab_size) {
  return (vocab_size + kBlockSize - 1) / kBlockSize;
}

struct alignas(16) Candidate {
  Wide key;
  Wide weight;
};

// Dynamic shared memory: this header, and then an array for each fact about the blocks.
struct Shared {
  struct Header {
    Candidate candidates[kMostCandidates];
    Wide partials[2][kMostThreads / kWarpSize];
    union {
      uint32_t histogram[kBins];
      float bands[kBins];
    };
    uint32_t ever_shortlisted, candidate_count;
  };
  static_assert(sizeof(Header) == TOKENRACE_HEADER_BYTES && TOKENRACE_BLOCK_BYTES == 19);

  TOKENRACE_DEVICE Header& header() const { return *reinterpret_cast<Header*>(base); }
  // A bit for each token.
  TOKENRACE_DEVICE uint32_t* adjusted() const { return array<uint32_t>(0); }
  TOKENRACE_DEVICE float* maxima() const { return array<float>(8); }
  TOKENRACE_DEVICE float* floors() const { return array<float>(12); }
  TOKENRACE_DEVICE uint16_t* shortlist() const { return array<uint16_t>(16); }
  TOKENRACE_DEVICE uint8_t* leaders() const { return array<uint8_t>(18); }

  template <class Value>
  TOKENRACE_DEVICE Value* array(int earlier_bytes_per_block) const {
    return reinterpret_cast<Value*>(base + sizeof(Header) + earlier_bytes_per_block * blocks);
  }

  unsigned char* base;
  int32_t blocks;
};

struct Larger {
  TOKENRACE_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
  TOKENRACE_DEVICE Wide operator()(Wide a, Wide b) const { return a > b ? a : b; }
};

struct Plus {
  TOKENRACE_DEVICE Wide operator()(Wide a, Wide b) const { return a + b; }
};

// Combines the values of each kWidth adjacent threads.
template <int kWidth, class Value, class Combine>
TOKENRACE_DEVICE Value across_lanes(Value value, Combine combine) {
#pragma unroll
  for (int distance = kWidth / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kWholeWarp, value, distance));
  }
  return value;
}

class ThreadBlock {
 public:
  TOKENRACE_DEVICE explicit ThreadBlock(Shared shared) : shared(shared) {
    if (rank() == 0) shared.header().ever_shortlisted = shared.header().candidate_count = 0;
  }

  static TOKENRACE_DEVICE int rank() { return static_cast<int>(threadIdx.x); }
  static TOKENRACE_DEVICE int size() { return static_cast<int>(blockDim.x); }
  static TOKENRACE_DEVICE int lane() { return rank() % kWarpSize; }

  // Shares out the numbers below `count`. A thread gets the same ones each time.
  template <class Index, class Visit>
  static TOKENRACE_DEVICE void for_each(Index count, const Visit& visit) {
#pragma unroll 1
    for (Index i = rank(); i < count; i += size()) visit(i);
  }

  // Both are barriers. They take integers, so the order of a sum cannot change it.
  TOKENRACE_DEVICE Wide largest(Wide own) { return reduce(own, Larger()); }
  TOKENRACE_DEVICE Wide sum(Wide own) { return reduce(own, Plus()); }

  // Lists the wanted blocks, in any order, and returns their number. Gathering them lets one round
  // of loads open them all. The counter never resets, which spares a barrier, but some barrier must
  // lie between the last use of one list and the making of the next.
  template <class IsWanted>
  TOKENRACE_DEVICE int32_t shortlist(const IsWanted& is_wanted) {
    uint32_t& counter = shared.header().ever_shortlisted;
    const uint32_t start = shortlisted_;
    for_each(shared.blocks, [&](int32_t b) {
      if (!is_wanted(b)) return;
      shared.shortlist()[atomicAdd(&counter, 1u) - start] = static_cast<uint16_t>(b);
    });
    __syncthreads();
    shortlisted_ = counter;
    return static_cast<int32_t>(shortlisted_ - start);
  }

  const Shared shared;

 private:
  // Two buffers take turns, so a warp that runs ahead cannot overwrite what a slow one still reads.
  template <class Combine>
  TOKENRACE_DEVICE Wide reduce(Wide own, Combine combine) {
    Wide* partials = shared.header().partials[turn_ ^= 1];
    own = across_lanes<kWarpSize>(own, combine);
    if (lane() == 0) partials[rank() / kWarpSize] = own;
    __syncthreads();
    return across_lanes<kWarpSize>(lane() < size() / kWarpSize ? partials[lane()] : 0, combine);
  }

  int turn_ = 0;
  uint32_t shortlisted_ = 0;
};

}  // namespace tokenrace
