// The C interface of the model kernels, which engine/modeling/backends/cpu calls.
#include <cstdlib>
#include <memory>

#include "common/visibility.h"
#include "model/cpu/attention.h"
#include "model/cpu/convolution.h"
#include "model/cpu/delta_rule.h"
#include "model/cpu/experts.h"
#include "model/cpu/pack.h"
#include "model/cpu/row_steps.h"

namespace tokenrace::model {
namespace {

// Allocated before the first step, so that none can fail.
class Scratch {
 public:
  Scratch(const Step* steps, int64_t count, const Pass& pass, int threads) {
    int64_t shared_bytes = 0;
    for (const Step* step = steps; step < steps + count; ++step) {
      int64_t bytes = 0;
      if (step->kind == kLinear) bytes = linear_scratch_bytes(*step->matrices, pass.rows(*step));
      if (step->kind == kExperts) bytes = Experts::scratch_bytes(*step, pass);
      if (step->kind == kAttend) {
        bytes = Attention::shared_bytes(*step, pass, threads);
        own_floats = std::max(own_floats, Attention::own_floats(*step));
      }
      if (step->kind == kDeltaRule) {
        own_floats = std::max(own_floats, DeltaRule::scratch_floats(*step));
      }
      shared_bytes = std::max(shared_bytes, bytes);
    }
    own_floats = divide_up(own_floats + 1, kLineFloats) * kLineFloats;
    const int64_t bytes = threads * own_floats * sizeof(float) + shared_bytes;
    memory_.reset(static_cast<float*>(
        std::aligned_alloc(kLineBytes, divide_up(bytes, kLineBytes) * kLineBytes)));
    shared = memory_ ? own() + threads * own_floats : nullptr;
  }

  float* own() const { return memory_.get(); }

  int64_t own_floats = 0;  // for each thread
  void* shared;            // a linear step's inputs, the experts' tokens, or attention's tasks

 private:
  static constexpr int kLineFloats = 2 * kLineBytes / sizeof(float);  // so that threads share none
  std::unique_ptr<float, void (*)(void*)> memory_{nullptr, std::free};
};

// A few rows take less time than handing one to another thread.
constexpr int64_t kRowsPerTask = 8;
constexpr int64_t kPackedRowsPerTask = 64;

// Calls visit with ranges of `size` rows.
template <class Visit>
void in_ranges(ThreadPool& pool, int64_t rows, int64_t size, const Visit& visit) {
  pool.run(divide_up(rows, size), [&](int64_t task, int) {
    visit(Range{task * size, std::min(rows, (task + 1) * size)});
  });
}

// The weights to fetch while threads wait after this step, or null. Experts are not chosen yet.
const Matrix* next_matrix(const Step& step, const Step* end) {
  const Step* next = std::find_if(&step + 1, end, [](const Step& each) {
    return each.kind == kLinear || each.kind == kExperts;
  });
  return next < end && next->kind == kLinear ? next->matrices : nullptr;
}

void run(const Step& step, const Step* end, const Pass& pass, const Scratch& scratch,
         ThreadPool& pool) {
  const auto each_row = [&](auto function) {
    in_ranges(pool, pass.rows(step), kRowsPerTask, [&](Range rows) {
      for (int64_t row = rows.first; row < rows.end; ++row) function(step, pass, row);
    });
  };
  switch (step.kind) {
    case kEmbed:
      return each_row(embed);
    case kSelect:
      return each_row(select);
    case kNorm:
      return each_row(norm);
    case kAngles:
      return each_row(angles);
    case kRotate:
      return each_row(rotate);
    case kMultiply:
      return each_row(multiply);
    case kLinear: {
      const LinearCall call{step.matrices,
                            pass.rows(step),
                            rows_of(pass, step.in),
                            rows_of(pass, step.out),
                            step.activation,
                            step.adds != 0,
                            step.scale,
                            step.softcap};
      return linear(call, pass, scratch.shared, pool, next_matrix(step, end));
    }
    case kExperts:
      return Experts(step, pass, scratch.shared).run(pool, next_matrix(step, end));
    case kConvolve:
      return convolve(step, pass, pool);
    case kDeltaRule:
      return DeltaRule(step, pass, scratch.own(), scratch.own_floats).run(pool);
    case kAttend:
      return Attention(step, pass, scratch.own(), scratch.own_floats, scratch.shared).run(pool);
  }
}

}  // namespace

// Python compares this with its own, since a stale library would misread every pointer.
TOKENRACE_EXPORT int32_t tokenrace_model_layout() {
  return kCacheBlockSize << 24 | sizeof(Step) << 14 | sizeof(Pass) << 6 | sizeof(Source);
}

TOKENRACE_EXPORT int64_t tokenrace_matrix_bytes(const Matrix* matrix) {
  int64_t bytes = 0;
  with_panels(*matrix, [&](const auto& panels) { bytes = panels.bytes(); });
  return bytes;
}

// The matrix's memory starts as zeros.
TOKENRACE_EXPORT void tokenrace_pack(const Matrix* matrix, const Source* source, int32_t threads) {
  const DefaultFloatMode mode;
  in_ranges(ThreadPool::with_threads(threads), source->rows, kPackedRowsPerTask,
            [&](Range rows) { pack(*matrix, *source, rows); });
}

// Returns 0 if memory ran out, before any step.
TOKENRACE_EXPORT int32_t tokenrace_run(const Step* steps, int32_t count, const Pass* pass,
                                       int32_t threads) {
  const DefaultFloatMode mode;
  ThreadPool& pool = ThreadPool::with_threads(threads);
  const Scratch scratch(steps, count, *pass, pool.threads());
  if (!scratch.shared) return false;
  for (const Step* step = steps; step < steps + count; ++step) {
    if (pass->rows(*step) > 0) run(*step, steps + count, *pass, scratch, pool);
  }
  return true;
}

}  // namespace tokenrace::model
