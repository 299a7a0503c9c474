// A short causal convolution of each column.
#pragma once

#include "common/thread_pool.h"
#include "model/cpu/activations.h"
#include "model/cpu/ring.h"

namespace tokenrace::model {

inline void convolve_row(const Step& step, const RingInput& x, const Chunk& chunk, int64_t row) {
  const int64_t width = step.out.width, oldest = x.pass.positions[row] + 1 - step.size;
  float* out = x.pass.at(step.out, row);
  step.shifts ? std::copy_n(step.shifts, width, out) : std::fill_n(out, width, 0);
  for (int64_t tap = std::max<int64_t>(0, -oldest); tap < step.size; ++tap) {
    const float *in = x.at(chunk, oldest + tap), *weights = step.factors + tap * width;
    const int64_t activation = tap == step.size - 1 ? step.activation : kIdentity;
    for (int64_t i = 0; i < width; i += kLanes) {
      const int64_t left = width - i;
      const Floats sum = multiply_add(load_some(in + i, left), load_some(weights + i, left),
                                      load_some(out + i, left));
      store_some(out + i, activated(activation, sum), left);
    }
  }
}

inline void convolve(const Step& step, const Pass& pass, ThreadPool& pool) {
  const RingInput x{pass, step.in, step.ring_offset};
  const int64_t* starts = pass.query_starts;
  pool.run(pass.tokens, [&](int64_t row, int) {
    const int64_t chunk = std::upper_bound(starts, starts + pass.chunks, row) - starts - 1;
    convolve_row(step, x, Chunk(pass, chunk), row);
  });
  pool.run(pass.chunks, [&](int64_t chunk, int) { x.keep(Chunk(pass, chunk), step.size - 1); });
}

}  // namespace tokenrace::model
