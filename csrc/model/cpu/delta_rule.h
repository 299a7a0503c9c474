// Gated DeltaNet's recurrence, token by token. A head's matrix is cut into strips of columns, each
// of which is a recurrence of its own, lies in one piece, and stays in the first-level cache.
#pragma once

#include <cmath>

#include "common/thread_pool.h"
#include "model/cpu/lanes.h"
#include "model/cpu/ring.h"

namespace tokenrace::model {

class DeltaRule {
  static constexpr int kColumns = 32, kVectors = kColumns / kLanes;

 public:
  // For each thread: a strip, as drafted tokens leave it.
  static int64_t scratch_floats(const Step& step) { return step.size * kColumns; }

  DeltaRule(const Step& step, const Pass& pass, float* scratch, int64_t scratch_each)
      : step_(step),
        pass_(pass),
        keys_{pass, step.keys, step.ring_offset},
        values_{pass, step.values, keys_.offset + step.keys.width},
        gates_{pass, step.gates, values_.offset + step.values.width},
        key_size_(step.size),
        heads_(step.gates.width / 2),
        value_size_(step.values.width / heads_),
        group_(heads_ * key_size_ / step.keys.width),
        scratch_(scratch),
        scratch_each_(scratch_each) {}

  void run(ThreadPool& pool) const {
    pool.run(pass_.chunks * heads_, [&](int64_t task, int thread) {
      const Chunk chunk(pass_, task / heads_);
      float* const spare = scratch_ + thread * scratch_each_;
      for (int64_t column = 0; column < value_size_; column += kColumns) {
        value_size_ - column >= kColumns ? run_strip<true>(chunk, task % heads_, column, spare)
                                         : run_strip<false>(chunk, task % heads_, column, spare);
      }
    });
    pool.run(pass_.chunks, [&](int64_t chunk, int) {
      for (const RingInput* input : {&keys_, &values_, &gates_})
        input->keep(Chunk(pass_, chunk), 0);
    });
  }

 private:
  struct Token {
    const float *query, *key, *value;
    float decay, beta;
    float* out;  // null for a replayed one
  };

  template <bool kIsWhole>
  void run_strip(const Chunk& chunk, int64_t head, int64_t column, float* spare) const {
    const int64_t width = kIsWhole ? kColumns : value_size_ - column;
    const int64_t in_keys = head / group_ * key_size_, in_values = head * value_size_ + column;
    float* const stored = pass_.state.matrices + chunk.span.slot * pass_.state.slot_stride +
                          step_.cache_offset + in_values * key_size_;
    if (chunk.span.since == 0) std::fill_n(stored, key_size_ * width, 0);
    const float* from = stored;
    for (int64_t position = chunk.span.since; position < chunk.end; ++position) {
      const float* gates = gates_.at(chunk, position) + head;
      const float* key = keys_.at(chunk, position) + in_keys;
      Token token{key,
                  key,
                  values_.at(chunk, position) + in_values,
                  decay_of(gates[heads_], head),
                  1 / (1 + std::exp(-gates[0])),
                  nullptr};
      if (position >= chunk.start) {
        token.query = pass_.at(step_.in, chunk.row_of(position)) + in_keys;
        token.out = pass_.at(step_.out, chunk.row_of(position)) + in_values;
      }
      float* const to = position < chunk.span.settled ? stored : spare;
      // While the first token works, the next strip comes in from memory.
      const int64_t ahead = position == chunk.span.since ? key_size_ * width : 0;
      take_in(token, from, to, width, ahead);
      from = to;
    }
  }

  // It stops falling at about 2^-87, so that no subnormal slows a product.
  float decay_of(float gate, int64_t head) const {
    const float x = gate + step_.shifts[head];
    const float exponent = step_.factors[head] * (x > 20 ? x : std::log1p(std::exp(x)));
    return std::exp(exponent < -60 ? -60 : exponent);
  }

  // The result is query @ (decay * S + outer(key, delta)), so one reading of S gives both sums.
  TOKENRACE_INLINE void take_in(const Token& token, const float* from, float* to, int64_t width,
                                int64_t ahead) const {
    const int64_t size = key_size_;
    const float *const query = token.query, *const key = token.key;
    Floats by_key[kVectors] = {}, by_query[kVectors] = {}, overlaps{};
    for (int64_t i = 0; i < size; ++i) {
      TOKENRACE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const float* at = from + i * width + v * kLanes;
        if (v * kLanes % 16 == 0) prefetch(reinterpret_cast<uintptr_t>(at + ahead));
        const Floats old = load_some(at, width - v * kLanes);
        by_key[v] = multiply_add(splat(key[i]), old, by_key[v]);
        by_query[v] = multiply_add(splat(query[i]), old, by_query[v]);
      }
    }
    for (int64_t i = 0; i < size; i += kLanes) {
      overlaps =
          multiply_add(load_some(query + i, size - i), load_some(key + i, size - i), overlaps);
    }
    const Floats overlap = splat(sum_of_lanes<float>(overlaps)), decay = splat(token.decay);
    Floats deltas[kVectors];
    TOKENRACE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int64_t left = width - v * kLanes;
      deltas[v] = (load_some(token.value + v * kLanes, left) - decay * by_key[v]) * token.beta;
      if (!token.out) continue;
      store_some(token.out + v * kLanes, multiply_add(decay, by_query[v], overlap * deltas[v]),
                 left);
    }
    for (int64_t i = 0; i < size; ++i) {
      const Floats own = splat(key[i]);
      TOKENRACE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const int64_t at = i * width + v * kLanes, left = width - v * kLanes;
        store_some(to + at, multiply_add(decay, load_some(from + at, left), own * deltas[v]), left);
      }
    }
  }

  const Step& step_;
  const Pass& pass_;
  const RingInput keys_, values_, gates_;
  const int64_t key_size_, heads_, value_size_, group_;
  float* const scratch_;
  const int64_t scratch_each_;
};

}  // namespace tokenrace::model
