// A forward pass as a list of steps. engine/modeling/backends/cpu/abi.py mirrors this file.
#pragma once

#include <cstdint>

namespace tokenrace::model {

constexpr int kCacheBlockSize = TOKENRACE_BLOCK_SIZE;

enum Format : int64_t { kFloat32, kFloat16, kBfloat16, kInt8, kPairedBfloat16, kFirstGgml };
enum Kind : int64_t {
  kEmbed,
  kSelect,
  kNorm,
  kAngles,
  kRotate,
  kMultiply,
  kLinear,
  kExperts,
  kAttend,
  kConvolve,
  kDeltaRule
};
enum Activation : int64_t { kIdentity, kGelu, kSilu, kSigmoid, kSwiglu, kGeglu, kClampedSwiglu };

// Some columns of a buffer that has a row for each token. One with no width is absent.
struct View {
  int64_t buffer, column, width, stride;
};

// Weights in the panels of matrix.h.
struct Matrix {
  char* panels;
  int64_t format, outputs, inputs;
  int64_t is_gated;  // it holds a gate and a value for each output
  // Projections of different formats cannot share panels, so the later ones follow as a matrix of
  // their own. Gates and values may be apart in this way too.
  const Matrix* rest;
  const int64_t* column_order;  // or null: which 32 inputs each 32 of its columns take
};

// Rows of a checkpoint's matrix, on their way into panels.
struct Source {
  const void* data;
  const float* bias;                                // or null
  int64_t format, rows, row_stride, column_stride;  // for ggml's blocks, in bytes
  int64_t first;  // the first row's number; the values of a gated matrix follow all its gates
};

// One operation of engine/modeling/ops.py.
struct Step {
  int64_t kind;
  int64_t is_selected;  // it has a row only for each token that gets logits
  View in, out;
  View keys, values;              // attend, delta rule
  View gates;                     // multiply, delta rule; experts: their scores
  int64_t adds;                   // the result is added to `out`
  const Matrix* matrices;         // one, or two for each expert
  const float *factors, *shifts;  // or null: those of engine/modeling/backends/tensors.py
  int64_t activation;
  int64_t by_position;  // embed
  // Of a norm, of a head's keys, of a convolution; experts: the top k; angles: the period.
  int64_t size;
  int64_t renormalizes;      // experts
  int64_t kv_heads, window;  // attend; the window is 0 if it has none
  // Where this layer starts in a block, or in a slot's matrices; angles: the positions' offset.
  int64_t cache_offset;
  int64_t ring_offset;  // where it starts in a row of a slot's ring
  float scale, softcap, epsilon, growth;
};

// The blocks of the layers with a window, or of the others.
struct Blocks {
  const int64_t *slot_mapping, *table_starts;
  void* first;
  int64_t stride;  // in numbers
};

// As in engine/modeling/forward_batch.py.
struct StateSpan {
  int64_t slot, since, settled;
};

// As in engine/modeling/recurrent_state.py.
struct RecurrentState {
  const StateSpan* spans;
  float *matrices, *rings;
  int64_t slot_stride, ring_rows, ring_width;
};

// What differs from one pass to the next. The arrays are those of engine/modeling/forward_batch.py.
struct Pass {
  int64_t tokens, logit_count, chunks;
  const int64_t *token_ids, *positions, *query_starts, *logit_indices, *block_tables;
  Blocks blocks, window_blocks;
  int64_t cache_format;
  RecurrentState state;
  float* const* buffers;
  int64_t may_use_vnni;

  int64_t rows(const Step& step) const { return step.is_selected ? logit_count : tokens; }
  float* at(const View& rows, int64_t row) const {
    return buffers[rows.buffer] + row * rows.stride + rows.column;
  }
};

}  // namespace tokenrace::model
