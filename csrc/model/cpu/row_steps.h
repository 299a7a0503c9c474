// The small steps, each on one token's row.
#pragma once

#include "model/cpu/activations.h"
#include "model/cpu/formats.h"

namespace tokenrace::model {

// Reads a row out of the panels, so that a tied head is held once.
inline void embed(const Step& step, const Pass& pass, int64_t row) {
  const int64_t id = (step.by_position ? pass.positions : pass.token_ids)[row];
  float* out = pass.at(step.out, row);
  with_panels(*step.matrices, [&](const auto& panels) {
    auto slice = panels.slice(panels.panel_of(id), 0);
    const int lane = panels.lane_of(id);
    for (int64_t first = 0; first < step.out.width; first += slice.kInputs, slice.advance()) {
      float weights[slice.kInputs];
      slice.read(lane, weights);
#pragma GCC unroll 1
      for (int k = 0; k < slice.kInputs; k += kLanes) {
        const int64_t left = step.out.width - first - k;
        write_some(out + first + k, load(weights + k) * step.scale, left, step.adds);
      }
    }
  });
}

inline void select(const Step& step, const Pass& pass, int64_t row) {
  std::copy_n(pass.at(step.in, pass.logit_indices[row]), step.in.width, pass.at(step.out, row));
}

template <class Term>
TOKENRACE_INLINE float mean_of(const float* x, int64_t size, const Term& term) {
  Floats sums{};
  for (int64_t i = 0; i < size; i += kLanes) {
    const Ints is_inside = lane_numbers() < static_cast<int32_t>(size - i);
    sums += is_inside ? term(load_some(x + i, size - i)) : Floats{};
  }
  return sum_of_lanes<float>(sums) / size;
}

// An RMS norm or a layer norm, of each `size` numbers.
inline void norm(const Step& step, const Pass& pass, int64_t row) {
  const int64_t size = step.size;
  for (int64_t first = 0; first < step.in.width; first += size) {
    const float* in = pass.at(step.in, row) + first;
    float* out = pass.at(step.out, row) + first;
    const float mean = step.shifts ? mean_of(in, size, [](Floats x) { return x; }) : 0;
    const float variance = mean_of(in, size, [&](Floats x) { return (x - mean) * (x - mean); });
    const float scale = 1 / std::sqrt(variance + step.epsilon);
    for (int64_t i = 0; i < size; i += kLanes) {
      const int64_t left = size - i;
      const Floats x = (load_some(in + i, left) - mean) * scale * load_some(step.factors + i, left);
      write_some(out + i, step.shifts ? x + load_some(step.shifts + i, left) : x, left, step.adds);
    }
  }
}

// A gate of one number stands for a whole row, and with no gates that number is the step's factor.
inline void multiply(const Step& step, const Pass& pass, int64_t row) {
  const float* in = pass.at(step.in, row);
  const float* gates = step.gates.width ? pass.at(step.gates, row) : step.factors;
  for (int64_t i = 0; i < step.out.width; i += kLanes) {
    const int64_t left = step.out.width - i;
    const Floats gate = step.gates.width > 1 ? load_some(gates + i, left) : splat(gates[0]);
    const Floats x = load_some(in + i, left) * activated(step.activation, gate);
    write_some(pass.at(step.out, row) + i, x, left, step.adds);
  }
}

// A position's cosines and then its sines. With no table, nothing depends on a table's length.
inline void angles(const Step& step, const Pass& pass, int64_t row) {
  float* out = pass.at(step.out, row);
  const int64_t half = step.out.width / 2;
  const int64_t position = pass.positions[row] + step.cache_offset;
  const float periods = position / step.size;
  const float scale = step.scale * (1 + step.growth * std::log(1 + periods));
  for (int64_t i = 0; i < half; ++i) {
    const float angle = static_cast<float>(position) * step.factors[i];
    out[i] = std::cos(angle) * scale;
    out[half + i] = std::sin(angle) * scale;
  }
}

// Turns the start of each head of `out` by the angles in `in`.
inline void rotate(const Step& step, const Pass& pass, int64_t row) {
  const float* turns = pass.at(step.in, row);
  const int64_t half = step.in.width / 2;
  for (int64_t first = 0; first < step.out.width; first += step.size) {
    float* head = pass.at(step.out, row) + first;
    for (int64_t i = 0; i < half; i += kLanes) {
      const int64_t left = half - i;
      const Floats cos = load_some(turns + i, left), sin = load_some(turns + half + i, left);
      const Floats a = load_some(head + i, left), b = load_some(head + half + i, left);
      store_some(head + i, a * cos - b * sin, left);
      store_some(head + half + i, b * cos + a * sin, left);
    }
  }
}

}  // namespace tokenrace::model
