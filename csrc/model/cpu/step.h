// A forward pass as a list of steps. engine/modeling/backends/cpu/abi.py mirrors this file.
#pragma once

#include <cstdint>

namespace tokenrace::model {

constexpr int kCacheBlockSize = TOKENRACE_BLOCK_SIZE;

enum Format : int64_t { kFloat32, kFloat16, kBfloat16, kInt8 };
enum Kind : int64_t { kEmbed, kSelect, kNorm, kAngles, kRotate, kLinear, kAttend };
enum Activation : int64_t { kIdentity, kGelu, kSiluGate };

// Some columns of a buffer that has a row for each token.
struct View {
  int64_t buffer, column, width, stride;
};

// Weights in the panels of matrix.h.
struct Matrix {
  char* panels;
  int64_t format, outputs, inputs;
  int64_t is_gated;  // it holds a gate and a value for each output
};

// Rows of a checkpoint's matrix, on their way into panels.
struct Source {
  const void* data;
  const float* bias;  // or null
  int64_t format, rows, row_stride, column_stride;
  int64_t first;  // the first row's number; the values of a gated matrix follow all its gates
};

struct Step {
  int64_t kind;
  int64_t is_selected;  // it has a row only for each token that gets logits
  View in, out;
  int64_t adds;  // embed, linear: the result is added to `out`
  Matrix matrix;
  int64_t activation;
  int64_t by_position;   // embed
  const float* factors;  // norm: the gains; angles: the frequencies
  const float* shifts;   // norm: makes it a layer norm
  int64_t size;          // norm, rotate, attend: of a head, or of a whole row
  View keys, values;     // attend
  int64_t cache_offset;  // attend: where this layer starts in a block
  int64_t window;        // attend: or 0
  float scale;           // attend, angles
  float softcap;         // attend: or 0
  float epsilon;         // norm
};

// What differs from one pass to the next. The arrays are those of engine/modeling/forward_batch.py.
struct Pass {
  int64_t tokens, logit_count, chunks;
  const int64_t *token_ids, *positions, *slot_mapping, *query_starts, *logit_indices,
      *block_table_starts, *block_tables;
  float* cache;
  int64_t block_stride;
  float* const* buffers;
  int64_t may_use_vnni;

  int64_t rows(const Step& step) const { return step.is_selected ? logit_count : tokens; }
  float* at(const View& rows, int64_t row) const {
    return buffers[rows.buffer] + row * rows.stride + rows.column;
  }
};

}  // namespace tokenrace::model
