// The C interface that engine/native.py loads.
#include <atomic>
#include <new>

#include "common/amx.h"
#include "common/float_mode.h"
#include "common/thread_pool.h"
#include "sampler/cpu/sampler.h"
#include "sampler/exports.h"

namespace tokenrace {
namespace {

// Below this many logits, waking a second thread costs more than it saves.
constexpr int64_t kLogitsPerThread = 32768;

template <class Element>
bool sample_rows(const SampleCall& call, int32_t threads) {
  const DefaultFloatMode mode;
  std::atomic<int64_t> next_row{0};
  std::atomic<bool> had_memory{true};
  // A task takes rows until none is left, so that it allocates once.
  const auto work = [&](int64_t, int) {
    if (next_row >= call.rows) return;
    try {
      Sampler<Element> sampler(call);
      for (int64_t row; (row = next_row++) < call.rows;) sampler.sample(row);
    } catch (const std::bad_alloc&) {
      had_memory = false;
    }
  };
  const int64_t useful =
      std::min<int64_t>({threads, call.rows, call.rows * call.vocab_size / kLogitsPerThread});
  if (useful > 1) {
    ThreadPool::with_threads(useful).run(useful, work);
  } else {
    work(0, 0);
  }
  return had_memory;
}

}  // namespace
}  // namespace tokenrace

// Returns 0 if memory ran out. The rows that it did not reach keep their status.
TOKENRACE_EXPORT int32_t tokenrace_sample(const tokenrace::SampleCall* call, int32_t threads) {
  using namespace tokenrace;
  if (call->dtype == kFloat16) return sample_rows<Float16>(*call, threads);
  if (call->dtype == kBfloat16) return sample_rows<Bfloat16>(*call, threads);
  return sample_rows<float>(*call, threads);
}

// How many of portable, AVX2, AVX-512 and AMX this processor runs. Ask the portable library.
TOKENRACE_EXPORT int32_t tokenrace_instruction_sets() {
#ifdef __x86_64__
  if (!(__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
        __builtin_cpu_supports("bmi2"))) {
    return 1;
  }
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                          __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
  return has_avx512 ? 3 + tokenrace::request_amx() : 2;
#else
  return 1;
#endif
}

// Gives the calling thread its helpers, and returns how many threads it then has.
TOKENRACE_EXPORT int32_t tokenrace_start_threads(int32_t threads, const void* cpus, int32_t bytes) {
  return tokenrace::ThreadPool::with_threads(threads).start(threads, cpus, bytes);
}

// The parts of the noise, so that each build can be held to known answers.
TOKENRACE_EXPORT void tokenrace_philox(uint32_t* words, uint64_t key) {
  using namespace tokenrace;
  Words<Longs> counter;
  for (int i = 0; i < 4; ++i) counter.at[i] = Longs{} + words[i];
  const auto output = philox<Longs, LowProduct>(counter, key);
  for (int i = 0; i < 4; ++i) words[i] = static_cast<uint32_t>(output.at[i][kLanes / 2 - 1]);
}
TOKENRACE_EXPORT float tokenrace_exponential(uint32_t bits) { return tokenrace::exponential(bits); }
TOKENRACE_EXPORT float tokenrace_noise(uint64_t key, uint32_t position, int32_t id) {
  const tokenrace::Noise noise{key, position};
  return noise.of_token(id, noise.of_block(id / tokenrace::kBlockSize));
}
