// The fused CUDA sampler. engine/sampling/reference.py states what it must return, and cuda.py
// there compiles and launches it. It keeps to barriers, whole-warp shuffles and ballots, and
// integer atomics, so that the emulator in tests/emulator can run it unchanged.
#include "sampler/cuda/nucleus.cuh"
#include "sampler/cuda/race.cuh"
#include "sampler/cuda/row.cuh"
#include "sampler/cuda/small_top_k.cuh"
#include "sampler/cuda/top_k.cuh"

extern __shared__ uint4 dynamic_shared_memory[];

namespace tokenrace {

static_assert(sizeof(SampleCall) == TOKENRACE_CALL_SIZE &&
                  sizeof(RowSettings) == TOKENRACE_ROW_SIZE,
              "the sources are out of date");

// Steps 5 to 7 of the contract.
TOKENRACE_DEVICE int32_t draw(const Row& row, const RowInput& input) {
  const RowSettings& settings = input.settings();
  if (is_greedy(settings)) return id_of(row.first());

  const Key least = reaching(min_p_prefix(settings.min_p, row.max(), settings.temperature).logit);
  if (const int32_t id = draw_small_top_k(row, input, least); id >= 0) return id;

  const Key top_k = top_k_prefix(row, settings.top_k);
  Key kept = Larger()(top_k, least);
  Nucleus nucleus(row, settings, top_k);

  if (const int32_t id = input.drafted(); id >= 0) {
    const Key drafted = key_of(row.logit(id), id);
    const Key window = Larger()(kept, top_k_prefix(row, input.call.candidate_window));
    if (drafted >= window && nucleus.holds(drafted)) return id;
  }

  // The nucleus is a prefix, so all of it comes before a winner that is outside it. Each round
  // races fewer tokens and the first token always passes, so the bound is never what ends this.
  const Race race(row, input, kept);
#pragma unroll 1
  for (int32_t round = 0; round < row.size(); ++round) {
    const Key winner = race.winner(kept);
    if (nucleus.holds(winner)) return id_of(winner);
    kept = winner + 1;
  }
  return id_of(row.first());
}

// The grid is rows by parts.
extern "C" __global__ void __launch_bounds__(kMostThreads, 1)
    sample_rows(const __grid_constant__ SampleCall call) {
  ThreadBlock threads(
      {reinterpret_cast<unsigned char*>(dynamic_shared_memory), blocks_in(call.vocab_size)});
  const RowInput input(call, blockIdx.x);
  if (has_penalty(input.settings()) && input.history_end() > call.history_stride) {
    call.token_ids[input.row] = 0;  // a graph was replayed past its history's room
    return;
  }
  Row row(input, threads);
  if (!row.scan(blockIdx.y, gridDim.y)) return;
  const Status status = row.open();
  const int32_t id = status == kOk ? draw(row, input) : 0;
  if (ThreadBlock::rank() == 0) {
    call.token_ids[input.row] = id;
    call.status[input.row] = status;
  }
}

}  // namespace tokenrace
