// A few queries attend to one segment of their text. Scores and results both grow lane by lane,
// each in one chain of multiply-adds over exactly its own terms, whichever queries share its tile.
#pragma once

#include "common/thread_pool.h"
#include "model/cpu/activations.h"
#include "model/cpu/kv_blocks.h"

namespace tokenrace::model {

constexpr int kSegment = 256;  // positions, counted from the start of the text
constexpr int kTileQueries = kLanes == 4 ? 3 : 6;

// A softmax before its division: the highest score, and the sum of exp(score - top).
struct Softmax {
  float top, total;
};

// Turns scores into weights. A position always falls in the same lane of the total.
TOKENRACE_APART inline Softmax weigh(float* scores, int32_t first, int32_t end, float softcap) {
  const int32_t start = first / kLanes * kLanes;
  for (int32_t at = start; softcap != 0 && at < end; at += kLanes) {
    store(scores + at, capped(load(scores + at), softcap));
  }
  // In the first and the last vector, a copy of a seen score stands for each that is not seen.
  const auto is_seen = [&](int32_t at) TOKENRACE_INLINE_LAMBDA {
    return (Unsigneds)(lane_numbers() + (at - first)) < static_cast<uint32_t>(end - first);
  };
  const int32_t last = (end - 1) / kLanes * kLanes;
  const Floats stand_in = splat(scores[first]);
  for (const int32_t at : {start, last})
    store(scores + at, is_seen(at) ? load(scores + at) : stand_in);
  Floats most = stand_in, totals{};
  for (int32_t at = start; at < end; at += kLanes) {
    totals += load(scores + at) * 0;  // keeps a NaN, which the rest would lose
    most = larger(most, load(scores + at));
  }
  const float top = largest_lane(most);
  for (int32_t at = start; at < end; at += kLanes) {
    const Floats weight = exp2_nonpositive((load(scores + at) - top) * kLog2E);
    store(scores + at, weight);
    totals += at == start || at == last ? (is_seen(at) ? weight : Floats{}) : weight;
  }
  return {top, sum_of_lanes<float>(totals)};
}

struct Query {
  const float* in;
  Range seen;  // positions

  Range within(int64_t segment) const {
    return {std::max(seen.first, segment * kSegment), std::min(seen.end, (segment + 1) * kSegment)};
  }
};

// A query's result for one segment: its Softmax, and then its weighted sum of values.
struct Partials {
  float* first;
  int64_t stride;

  static int64_t floats_each(int64_t value_size) {
    return (1 + divide_up(value_size, kLanes)) * kLanes;
  }
  Softmax& softmax(int64_t query) const {
    return *reinterpret_cast<Softmax*>(first + query * stride);
  }
  float* sums(int64_t query) const { return first + query * stride + kLanes; }
};

// Some queries of one sequence that share a head of keys, in the order of their positions.
template <class Element>
struct Tile {
  const KvBlocks<Element>& cache;
  const int64_t* table;
  int64_t head;
  const Query* queries;
  int64_t segment;
  bool fetches;  // no tile has just read this segment
  Partials results;
};

template <class Element, int kCount>
class TileAttention : Tile<Element> {
  using Tile<Element>::cache, Tile<Element>::table, Tile<Element>::head, Tile<Element>::queries,
      Tile<Element>::segment, Tile<Element>::fetches, Tile<Element>::results;

 public:
  explicit TileAttention(const Tile<Element>& tile)
      : Tile<Element>(tile),
        origin_(queries[0].within(segment).first / kCacheBlockSize * kCacheBlockSize),
        end_(queries[kCount - 1].within(segment).end) {}

  TOKENRACE_APART void run() {
    for (int64_t at = origin_; at < end_; at += kSpan) score(at);
    for (int q = 0; q < kCount; ++q) {
      const auto [first, end] = queries[q].within(segment);
      if (first >= end) continue;
      results.softmax(q) = weigh(weights_[q], first - origin_, end - origin_, cache.step.softcap);
    }
    for (int64_t column = 0; column < cache.value_size; column += kSpan) mix(column);
  }

 private:
  // Of sums for each query: as many as the registers hold.
  static constexpr int kVectors = kLanes == 16 || kCount <= 3 ? 4 : 2;
  static constexpr int kSpan = kVectors * kLanes, kFetchedAhead = std::max(kSpan, 32);

  // That of a position, or else the last one.
  int64_t block(int64_t at) const {
    return table[std::min(at, queries[kCount - 1].seen.end - 1) / kCacheBlockSize];
  }

  // Scores a span of positions. An unwritten slot spoils only its own lane, which `weigh` skips.
  TOKENRACE_INLINE void score(int64_t first) {
    const Element* keys[kVectors];
    for (int v = 0; v < kVectors; ++v) {
      const int64_t at = first + v * kLanes < end_ ? first + v * kLanes : first;
      keys[v] = cache.keys_in(table[at / kCacheBlockSize], head) + at % kCacheBlockSize;
    }
    // Later keys, and the values that `mix` will read.
    constexpr int kBlocks = kSpan / kCacheBlockSize, kRowBytes = kCacheBlockSize * sizeof(Element);
    uintptr_t wanted[2 * kBlocks];
    for (int b = 0; b < kBlocks; ++b) {
      const int64_t at = first + b * kCacheBlockSize;
      wanted[2 * b] = reinterpret_cast<uintptr_t>(cache.keys_in(block(at + kFetchedAhead), head));
      wanted[2 * b + 1] = reinterpret_cast<uintptr_t>(cache.values_in(block(at), head));
    }
    const float* in[kCount];
    for (int q = 0; q < kCount; ++q) in[q] = queries[q].in;
    Floats sums[kCount][kVectors] = {};
    for (int64_t i = 0, size = cache.key_size; i < size; ++i) {
      if (fetches && i * kRowBytes % kLineBytes == 0) {
        for (const uintptr_t each : wanted) prefetch(each + i * kRowBytes);
      }
      add_products(
          sums, [&](int q) TOKENRACE_INLINE_LAMBDA { return in[q][i]; },
          [&](int v) TOKENRACE_INLINE_LAMBDA { return keys[v] + i * kCacheBlockSize; });
    }
    TOKENRACE_UNROLL
    for (int i = 0; i < kCount * kVectors; ++i) {
      const int q = i / kVectors, v = i % kVectors;
      store(weights_[q] + (first - origin_) + v * kLanes, sums[q][v] * cache.step.scale);
    }
  }

  // Adds factor(q) * vector(v) to each sum. The fewer of the two stay in registers.
  template <class Factor, class Vector>
  static TOKENRACE_INLINE void add_products(Floats (&sums)[kCount][kVectors], const Factor& factor,
                                            const Vector& vector) {
    TOKENRACE_UNROLL
    for (int i = 0; i < kCount * kVectors; ++i) {
      const int q = kCount < kVectors ? i % kCount : i / kVectors;
      const int v = kCount < kVectors ? i / kCount : i % kVectors;
      sums[q][v] = multiply_add(splat(factor(q)), load(vector(v)), sums[q][v]);
    }
  }

  // A span of each result. Lanes past a value's end read what follows it, and are never used.
  TOKENRACE_INLINE void mix(int64_t column) const {
    const int64_t size = cache.value_size;
    int64_t columns[kVectors];
    for (int v = 0; v < kVectors; ++v) {
      columns[v] = column + v * kLanes < size ? column + v * kLanes : column;
    }
    Floats sums[kCount][kVectors] = {};
    for (int64_t first = origin_; first < end_; first += kCacheBlockSize) {
      const Element* value = cache.values_in(table[first / kCacheBlockSize], head);
      const int64_t end = std::min(first + kCacheBlockSize, end_);
      // The next segment's keys, so that memory is busy in both phases.
      const uintptr_t to_keys =
          reinterpret_cast<uintptr_t>(cache.keys_in(block(first + kSegment), head)) -
          reinterpret_cast<uintptr_t>(value);
      if (queries[kCount - 1].seen.first <= first && end <= queries[0].seen.end) {
        for (int64_t at = first - origin_; at < end - origin_; ++at, value += size) {
          for (size_t i = 0; fetches && i < kSpan * sizeof(Element); i += kLineBytes) {
            prefetch(reinterpret_cast<uintptr_t>(value + column) + to_keys + i);
          }
          add_products(
              sums, [&](int q) TOKENRACE_INLINE_LAMBDA { return weights_[q][at]; },
              [&](int v) TOKENRACE_INLINE_LAMBDA { return value + columns[v]; });
        }
        continue;
      }
      for (int64_t at = first; at < end; ++at, value += size) {
        TOKENRACE_UNROLL
        for (int q = 0; q < kCount; ++q) {
          if (at < queries[q].seen.first || at >= queries[q].seen.end) continue;
          const Floats weight = splat(weights_[q][at - origin_]);
          TOKENRACE_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            sums[q][v] = multiply_add(weight, load(value + columns[v]), sums[q][v]);
          }
        }
      }
    }
    TOKENRACE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      TOKENRACE_UNROLL
      for (int q = 0; q < kCount; ++q) store(results.sums(q) + columns[v], sums[q][v]);
    }
  }

  const int64_t origin_, end_;
  alignas(kLineBytes) float weights_[kCount][kSegment + kSpan];  // from the origin on
};

}  // namespace tokenrace::model
