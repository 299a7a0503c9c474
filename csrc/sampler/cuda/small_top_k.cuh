// The whole draw for a small top_k: its candidates fit in shared memory, with a thread for each.
#pragma once

#include "sampler/cuda/nucleus.cuh"
#include "sampler/cuda/row.cuh"

namespace tokenrace {

constexpr int kBands = 128;  // block b lies in band b % kBands

// A logit that k tokens reach, since k bands do. Few more tokens than that reach it, as a rule.
TOKENRACE_DEVICE Key bound_for(const Row& row, int32_t k) {
  float* bands = row.threads.shared.header().bands;
  ThreadBlock::for_each(kBands, [&](int band) {
    float max = -INFINITY;
#pragma unroll 4
    for (int32_t b = band; b < row.blocks(); b += kBands) max = fmaxf(max, row.max_of(b));
    bands[band] = max;
  });
  __syncthreads();
  Key bound = all_finite();
  ThreadBlock::for_each(kBands, [&](int band) {
    const float own = bands[band];
    int32_t reach = 0;
#pragma unroll 32
    for (int other = 0; other < kBands; ++other) reach += bands[other] >= own;
    if (reach >= k) bound = Larger()(bound, reaching(own));
  });
  return row.threads.largest(bound);
}

// Lists the tokens of a prefix with their weights, as far as they fit, and returns their number.
TOKENRACE_DEVICE uint32_t list_candidates(const Row& row, Key prefix, float temperature) {
  Shared::Header& header = row.threads.shared.header();
  const int32_t shortlisted = row.shortlist(prefix);
  row.for_each_group(shortlisted, prefix, [&](const Group& group, int32_t first, uint32_t bits) {
    for_each_bit(bits, [&](int i) {
      const uint32_t place = atomicAdd(&header.candidate_count, 1u);
      if (place >= kMostCandidates) return;
      const float logit = group.get(i);
      header.candidates[place] = {key_of(logit, first + i),
                                  in_units(weight(logit, row.max(), temperature))};
    });
  });
  __syncthreads();
  return header.candidate_count;
}

// The winner's id, or -1 if top_k is not small or too many tokens tie. `least` is min_p's prefix.
TOKENRACE_DEVICE int32_t draw_small_top_k(const Row& row, const RowInput& input, Key least) {
  const RowSettings& settings = input.settings();
  if (settings.top_k == 0 || settings.top_k > kBands) return -1;
  const uint32_t count = list_candidates(row, bound_for(row, settings.top_k), settings.temperature);
  if (count > kMostCandidates || count > blockDim.x) return -1;

  const Candidate* candidates = row.threads.shared.header().candidates;
  Candidate own{};
  Key entry = 0;
  Wide weight_before = 0;
  int32_t place = settings.top_k;
  if (threadIdx.x < count) {
    own = candidates[threadIdx.x], place = 0;
#pragma unroll 8
    for (uint32_t i = 0; i < count; ++i) {
      const Candidate other = candidates[i];
      if (other.key > own.key) ++place, weight_before += other.weight;
    }
    const Noise noise{settings.key, input.position()};
    const int32_t id = id_of(own.key);
    const float score = weight(value_of(own.key), row.max(), settings.temperature) /
                        noise.of_token(id, noise.of_block(id / kBlockSize));
    const bool is_drafted = id == input.drafted() && place < input.call.candidate_window;
    entry = key_of(is_drafted ? INFINITY : score, id);
  }
  const double total = row.threads.sum(place < settings.top_k ? own.weight : 0);
  const bool in_top_p = settings.top_p == 1 || weight_before < settings.top_p * total;
  const bool is_kept = place < settings.top_k && in_top_p && own.key >= least;
  return id_of(row.threads.largest(is_kept ? entry : 0));
}

}  // namespace tokenrace
