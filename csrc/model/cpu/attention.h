// Paged attention. In a block, each head has its values as [token][size], and then its keys as
// [size][token]. So scores and results both grow lane by lane, each in one chain of multiply-adds
// over exactly its own terms, whichever queries share its tile.
#pragma once

#include <cmath>

#include "common/thread_pool.h"
#include "model/cpu/activations.h"

namespace tokenrace::model {

class Attention {
  static constexpr int kMostQueries = kLanes == 16 ? 6 : 3;
  static constexpr int kVectors = 4;  // of sums, for each query
  static constexpr int kSpan = kVectors * kLanes;

 public:
  // For each thread: a tile's scores, from the start of a block to the end of a span.
  static int64_t scratch_floats(int64_t longest) {
    return kMostQueries * (divide_up(longest, kSpan) + 1) * kSpan;
  }

  // Of a tile of queries, which are numbered by token and then by head within their group.
  struct Start {
    int64_t chunk, head, first;
  };

  static int64_t most_tiles(const Step& step, const Pass& pass) {
    const int64_t heads = step.kv_heads, group = step.in.width / step.size / heads;
    return heads * (pass.tokens * group / kMostQueries + pass.chunks);
  }

  Attention(const Step& step, const Pass& pass, float* scratch, int64_t scratch_floats,
            Start* starts)
      : step_(step),
        pass_(pass),
        blocks_(step.window ? pass.window_blocks : pass.blocks),
        key_size_(step.size),
        heads_(step.kv_heads),
        value_size_(step.out.width / (step.in.width / key_size_)),
        group_(step.in.width / key_size_ / heads_),
        scores_(scratch),
        scores_each_(scratch_floats / kMostQueries),
        starts_(starts) {}

  void run(ThreadPool& pool) const {
    if (step_.keys.width) pool.run(pass_.tokens, [&](int64_t row, int) { keep(row); });
    int64_t tiles = 0;
    for (int64_t chunk = 0; chunk < pass_.chunks; ++chunk) {
      const int64_t end = pass_.query_starts[chunk + 1] * group_;
      for (int64_t head = 0; head < heads_; ++head) {
        for (int64_t first = pass_.query_starts[chunk] * group_; first < end;
             first += kMostQueries) {
          starts_[tiles++] = {chunk, head, first};
        }
      }
    }
    pool.run(tiles, [&](int64_t tile, int thread) {
      const Start start = starts_[tile];
      float* const scores = scores_ + thread * kMostQueries * scores_each_;
      with_constant<kMostQueries>(
          pass_.query_starts[start.chunk + 1] * group_ - start.first,
          [&](auto count) { attend<count()>(start.chunk, start.head, start.first, scores); });
    });
  }

 private:
  struct Query {
    const float* in;
    float* out;
    Range seen;         // positions
    float* weights;     // from the tile's origin on
    const float* sink;  // or null
    float total;
  };

  // Some queries of one sequence that share a head of keys, in the order of their positions.
  template <int kCount>
  struct Tile {
    Query queries[kCount];
    const int64_t* table;
    int64_t head, origin, end;
  };

  float* values_in(int64_t block, int64_t head) const {
    return blocks_.first + block * blocks_.stride + step_.cache_offset +
           head * kCacheBlockSize * (value_size_ + key_size_);
  }
  float* keys_in(int64_t block, int64_t head) const {
    return values_in(block, head) + kCacheBlockSize * value_size_;
  }

  void keep(int64_t row) const {
    const int64_t block = blocks_.slot_mapping[row] / kCacheBlockSize,
                  token = blocks_.slot_mapping[row] % kCacheBlockSize;
    for (int64_t head = 0; head < heads_; ++head) {
      std::copy_n(pass_.at(step_.values, row) + head * value_size_, value_size_,
                  values_in(block, head) + token * value_size_);
      const float* key = pass_.at(step_.keys, row) + head * key_size_;
      float* to = keys_in(block, head) + token;
      for (int64_t i = 0; i < key_size_; ++i) to[i * kCacheBlockSize] = key[i];
    }
  }

  template <int kCount>
  void attend(int64_t chunk, int64_t head, int64_t first, float* scores) const {
    Tile<kCount> tile;
    for (int i = 0; i < kCount; ++i) {
      const int64_t row = (first + i) / group_, own_head = head * group_ + (first + i) % group_;
      const int64_t end = pass_.positions[row] + 1;
      tile.queries[i] = {pass_.at(step_.in, row) + own_head * key_size_,
                         pass_.at(step_.out, row) + own_head * value_size_,
                         {step_.window ? std::max<int64_t>(0, end - step_.window) : 0, end},
                         scores + i * scores_each_,
                         step_.shifts ? step_.shifts + own_head : nullptr,
                         0};
    }
    tile.table = pass_.block_tables + blocks_.table_starts[chunk];
    tile.head = head;
    tile.origin = tile.queries[0].seen.first / kCacheBlockSize * kCacheBlockSize;
    tile.end = tile.queries[kCount - 1].seen.end;
    for (int64_t at = tile.origin; at < tile.end; at += kSpan) score(tile, at);
    for (Query& query : tile.queries) weigh(query, tile.origin);
    for (int64_t column = 0; column < value_size_; column += kSpan) mix(tile, column);
  }

  // Scores a span of positions. An unwritten slot spoils only its own lane, which `weigh` skips.
  template <int kCount>
  void score(const Tile<kCount>& tile, int64_t first) const {
    const float* keys[kVectors];
    for (int v = 0; v < kVectors; ++v) {
      const int64_t at = first + v * kLanes < tile.end ? first + v * kLanes : first;
      keys[v] = keys_in(tile.table[at / kCacheBlockSize], tile.head) + at % kCacheBlockSize;
    }
    const uintptr_t to_values = kCacheBlockSize * value_size_ * sizeof(float);
    Floats sums[kCount][kVectors] = {};
    for (int64_t i = 0; i < key_size_; ++i) {
      TOKENRACE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const float* from = keys[v] + i * kCacheBlockSize;
        if (v * kLanes % kCacheBlockSize == 0) {  // the next keys, and the values that `mix` reads
          prefetch_near(reinterpret_cast<uintptr_t>(from) + 8 * kLineBytes);
          prefetch_near(reinterpret_cast<uintptr_t>(from) - to_values);
        }
        const Floats key = load(from);
        TOKENRACE_UNROLL
        for (int q = 0; q < kCount; ++q) {
          sums[q][v] = multiply_add(splat(tile.queries[q].in[i]), key, sums[q][v]);
        }
      }
    }
    TOKENRACE_UNROLL
    for (int q = 0; q < kCount; ++q) {
      float* to = tile.queries[q].weights + (first - tile.origin);
      TOKENRACE_UNROLL
      for (int v = 0; v < kVectors; ++v) store(to + v * kLanes, sums[q][v] * step_.scale);
    }
  }

  // A softmax, but for the division. A position always falls in the same lane of the total.
  void weigh(Query& query, int64_t origin) const {
    const int32_t first = query.seen.first - origin, end = query.seen.end - origin;
    const auto is_seen = [&](int32_t at) TOKENRACE_INLINE_LAMBDA {
      return (Unsigneds)(lane_numbers() + (at - first)) < static_cast<uint32_t>(end - first);
    };
    float* const weights = query.weights;
    Floats most = splat(query.sink ? *query.sink : -INFINITY), totals{};
    for (int32_t at = first / kLanes * kLanes; at < end; at += kLanes) {
      Floats score = load(weights + at);
      totals += is_seen(at) ? score * 0 : Floats{};  // keeps a NaN, which the rest would lose
      if (step_.softcap != 0) {
        score = capped(score, step_.softcap);
        store(weights + at, score);
      }
      most = is_seen(at) ? larger(most, score) : most;
    }
    const float top = largest_lane(most);
    for (int32_t at = first / kLanes * kLanes; at < end; at += kLanes) {
      const Floats weight = exp2_nonpositive((load(weights + at) - top) * kLog2E);
      store(weights + at, weight);
      totals += is_seen(at) ? weight : Floats{};
    }
    query.total = sum_of_lanes<float>(totals) + (query.sink ? std::exp(*query.sink - top) : 0);
  }

  // A span of each result. Lanes past a value's end read what follows it, and are not stored.
  template <int kCount>
  void mix(const Tile<kCount>& tile, int64_t column) const {
    int64_t columns[kVectors];
    for (int v = 0; v < kVectors; ++v) {
      columns[v] = column + v * kLanes < value_size_ ? column + v * kLanes : column;
    }
    Floats sums[kCount][kVectors] = {};
    const auto add = [&](const float* value, int64_t at, bool all_see) TOKENRACE_INLINE_LAMBDA {
      Floats parts[kVectors];
      TOKENRACE_UNROLL
      for (int v = 0; v < kVectors; ++v) parts[v] = load(value + columns[v]);
      TOKENRACE_UNROLL
      for (int q = 0; q < kCount; ++q) {
        const Query& query = tile.queries[q];
        if (!all_see && (at < query.seen.first || at >= query.seen.end)) continue;
        const Floats weight = splat(query.weights[at - tile.origin]);
        TOKENRACE_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[q][v] = multiply_add(weight, parts[v], sums[q][v]);
      }
    };
    for (int64_t first = tile.origin; first < tile.end; first += kCacheBlockSize) {
      const float* value = values_in(tile.table[first / kCacheBlockSize], tile.head);
      const int64_t end = std::min(first + kCacheBlockSize, tile.end);
      if (tile.queries[kCount - 1].seen.first <= first && end <= tile.queries[0].seen.end) {
        for (int64_t at = first; at < end; ++at, value += value_size_) add(value, at, true);
      } else {
        for (int64_t at = first; at < end; ++at, value += value_size_) add(value, at, false);
      }
    }
    TOKENRACE_UNROLL
    for (int q = 0; q < kCount; ++q) {
      TOKENRACE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const int64_t at = column + v * kLanes;
        store_some(tile.queries[q].out + at, sums[q][v] / tile.queries[q].total, value_size_ - at);
      }
    }
  }

  const Step& step_;
  const Pass& pass_;
  const Blocks& blocks_;
  const int64_t key_size_, heads_, value_size_, group_;
  float* const scores_;
  const int64_t scores_each_;
  Start* const starts_;
};

}  // namespace tokenrace::model
