// The C interface of the model kernels, which engine/modeling/kernels calls.
#include <cstdlib>
#include <memory>

#include "common/visibility.h"
#include "cpu/model/attention.h"
#include "cpu/model/linear.h"
#include "cpu/model/pack.h"
#include "cpu/model/row_steps.h"

namespace tokenrace::model {
namespace {

// Allocated before the threads start, so that none can fail while the others wait for it.
class Scratch {
 public:
  Scratch(const Step* steps, int64_t count, const Pass& pass, int threads) {
    int64_t longest = 0, input_bytes = 0;
    for (int64_t row = 0; pass.positions && row < pass.tokens; ++row) {
      longest = std::max(longest, pass.positions[row] + 1);
    }
    for (const Step* step = steps; step < steps + count; ++step) {
      if (step->kind != kLinear) continue;
      input_bytes = std::max(input_bytes, linear_scratch_bytes(*step, pass));
    }
    scores_each = Attention::scratch_floats(longest);
    const int64_t bytes = threads * scores_each * sizeof(float) + input_bytes;
    memory_.reset(static_cast<float*>(
        std::aligned_alloc(kLineBytes, divide_up(bytes, kLineBytes) * kLineBytes)));
    inputs = memory_ ? scores(threads) : nullptr;
  }

  float* scores(int thread) const { return memory_.get() + thread * scores_each; }

  int64_t scores_each;
  void* inputs;

 private:
  std::unique_ptr<float, void (*)(void*)> memory_{nullptr, std::free};
};

void run(const Step& step, const Pass& pass, const Scratch& scratch, Worker& worker) {
  const auto each_row = [&](auto function) {
    worker.for_own_rows(pass.rows(step), [&](int64_t row) { function(step, pass, row); });
  };
  switch (step.kind) {
    case kEmbed:
      return each_row(embed);
    case kSelect:
      worker.wait_for_all();  // it reads the rows of other threads
      each_row(select);
      return worker.wait_for_all();
    case kNorm:
      return each_row(norm);
    case kAngles:
      return each_row(angles);
    case kRotate:
      return each_row(rotate);
    case kLinear:
      return linear(step, pass, scratch.inputs, worker);
    case kAttend:
      return Attention(step, pass, scratch.scores(worker.number), scratch.scores_each).run(worker);
  }
}

}  // namespace

// Python compares this with its own, since a stale library would misread every pointer.
TOKENRACE_EXPORT int32_t tokenrace_model_layout() {
  return sizeof(Step) << 16 | sizeof(Pass) << 8 | sizeof(Source);
}

TOKENRACE_EXPORT int64_t tokenrace_matrix_bytes(const Matrix* matrix) {
  int64_t bytes = 0;
  with_panels(*matrix, [&](const auto& panels) { bytes = panels.bytes(); });
  return bytes;
}

// The matrix's memory starts as zeros.
TOKENRACE_EXPORT void tokenrace_pack(const Matrix* matrix, const Source* source, int32_t threads) {
  run_team(threads, [&](Worker& worker) { pack(*matrix, *source, worker); });
}

// Returns 0 if memory ran out, before any step.
TOKENRACE_EXPORT int32_t tokenrace_run(const Step* steps, int32_t count, const Pass* pass,
                                       int32_t threads) {
  const Scratch scratch(steps, count, *pass, threads);
  if (!scratch.inputs) return false;
  run_team(threads, [&](Worker& worker) {
    const Step *const end = steps + count, *next_linear = nullptr;
    for (const Step* step = steps; step < end; ++step) {
      if (!next_linear || next_linear < step) {
        next_linear =
            std::find_if(step, end, [](const Step& each) { return each.kind == kLinear; });
        if (next_linear < end) worker.upcoming = first_weights(next_linear->matrix, worker);
      }
      if (pass->rows(*step) > 0) run(*step, *pass, scratch, worker);
    }
  });
  return true;
}

}  // namespace tokenrace::model
