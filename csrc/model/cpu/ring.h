// An input of a convolution or a recurrence, at any position that a chunk may read: the pass has
// the chunk's own, and its slot's ring the earlier ones. See engine/modeling/recurrent_state.py.
#pragma once

#include <algorithm>

#include "model/cpu/step.h"

namespace tokenrace::model {

struct Chunk {
  Chunk(const Pass& pass, int64_t number)
      : span(pass.state.spans[number]),
        first_row(pass.query_starts[number]),
        start(pass.positions[first_row]),
        end(start + pass.query_starts[number + 1] - first_row) {}

  int64_t row_of(int64_t position) const { return first_row + position - start; }

  const StateSpan span;
  const int64_t first_row, start, end;
};

struct RingInput {
  const Pass& pass;
  const View& view;
  int64_t offset;  // in a row of the ring

  const float* at(const Chunk& chunk, int64_t position) const {
    return position < chunk.start ? kept(chunk, position) : pass.at(view, chunk.row_of(position));
  }

  // Keeps what the next pass may read. It overwrites older rows, so all reading comes first.
  void keep(const Chunk& chunk, int64_t history) const {
    for (int64_t position = std::max(chunk.start, chunk.span.settled - history);
         position < chunk.end; ++position) {
      std::copy_n(at(chunk, position), view.width, kept(chunk, position));
    }
  }

  float* kept(const Chunk& chunk, int64_t position) const {
    const RecurrentState& state = pass.state;
    return state.rings + chunk.span.slot * state.slot_stride +
           position % state.ring_rows * state.ring_width + offset;
  }
};

}  // namespace tokenrace::model
