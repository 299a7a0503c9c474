// The fused CUDA sampler: one thread block a row. engine/sampling/reference.py states what it must
// return. It keeps to barriers, whole-warp shuffles and ballots, and integer atomics, so that the
// emulator in tests/emulator can run it unchanged.
#pragma once

#include "sampler/cuda/nucleus.cuh"
#include "sampler/cuda/race.cuh"
#include "sampler/cuda/row.cuh"
#include "sampler/cuda/top_k.cuh"

extern __shared__ uint4 dynamic_shared_memory[];

namespace tokenrace {

// Steps 5 to 7 of the contract.
template <Dtype kDtype>
TOKENRACE_DEVICE Key draw(const Row<kDtype>& row, const RowInput& input) {
  const RowSettings& settings = input.settings();
  if (is_greedy(settings)) return row.first();

  const Key top_k = top_k_prefix(row, settings.top_k);
  const float least = min_p_prefix(settings.min_p, row.max(), settings.temperature).logit;
  Key kept = Larger()(top_k, reaching(least));
  Nucleus<kDtype> nucleus(row, settings, top_k);

  if (const int32_t id = input.drafted(); id >= 0) {
    const Key drafted = key_of(row.logit(id), id);
    const Key window = Larger()(kept, top_k_prefix(row, input.call.candidate_window));
    if (drafted >= window && nucleus.holds(drafted)) return drafted;
  }

  // The nucleus is a prefix, so all of it comes before a winner that is outside it. Each round
  // races fewer tokens and the first token always passes, so the bound is never what ends this.
  const Race<kDtype> race(row, input, kept);
#pragma unroll 1
  for (int32_t round = 0; round < row.size(); ++round) {
    const Key winner = race.winner(kept);
    if (nucleus.holds(winner)) return winner;
    kept = winner + 1;
  }
  return row.first();
}

template <Dtype kDtype>
__global__ void __launch_bounds__(kMostThreads, 1)
    sample_rows(const __grid_constant__ SampleCall call) {
  ThreadBlock threads(
      {reinterpret_cast<unsigned char*>(dynamic_shared_memory), blocks_in(call.vocab_size)});
  const RowInput input(call, blockIdx.x);
  Row<kDtype> row(input, threads);
  const Status status = row.open();
  const int32_t id = status == kOk ? id_of(draw(row, input)) : 0;
  if (ThreadBlock::rank() == 0) {
    call.token_ids[input.row] = id;
    call.status[input.row] = status;
  }
}

}  // namespace tokenrace
