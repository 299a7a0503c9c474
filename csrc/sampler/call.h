// What Python hands to a sampler kernel. packing.py and call.py in engine/sampling mirror it.
#pragma once

#include "common/qualifiers.h"
#include "common/standard.h"

namespace tokenrace {

enum Status : int32_t { kOk = 0, kBadLogits = 1, kNoCandidate = 2, kUnwritten = 3 };

enum Dtype : int32_t { kFloat32 = 0, kFloat16 = 1, kBfloat16 = 2 };

// A stretch of SampleCall::listed_ids.
struct Span {
  int32_t start;
  int32_t length;
};

struct RowSettings {
  uint64_t key;
  double top_p;
  double min_p;
  float temperature;  // 0, or within [1e-30, 1e30]
  float repetition_penalty;
  float frequency_penalty;
  float presence_penalty;
  int32_t top_k;  // 0 keeps all
  int32_t min_tokens;
  Span allowed;  // empty allows all
  Span banned;
  Span held_back;      // banned until min_tokens are out
  Span biased;         // distinct ids, ascending
  int32_t first_bias;  // where the values for `biased` start in SampleCall::biases
};

// Whether the row keeps its first token alone.
TOKENRACE_SHARED bool is_greedy(const RowSettings& row) {
  return row.temperature == 0 || row.top_k == 1 || row.top_p == 0;
}

// Python has checked that every listed id is below vocab_size. Strides count elements.
struct SampleCall {
  const void* logits;
  int64_t rows;
  int64_t row_stride;
  int64_t column_stride;
  int32_t vocab_size;
  Dtype dtype;

  // For each sequence. The rows that verify a draft share one, and see more or less of its history.
  const RowSettings* settings;
  const int32_t* listed_ids;
  const float* biases;
  const int32_t* history;  // the prompt, then the output; read only if the row has a penalty
  int64_t history_stride;
  const int64_t* prompt_lengths;

  // For each row.
  const int64_t* sequences;  // null if row i is sequence i
  const int64_t* output_lengths;
  const int64_t* positions;
  const int64_t* drafted;  // may be null; a token that wins if it is a candidate, or -1
  int32_t candidate_window;
  const uint32_t* bitmask;  // may be null
  int64_t bitmask_stride;
  // The CUDA kernel's: a word for each token if any row lists an id, or else for each 64.
  uint32_t* scratch;
  int64_t scratch_stride;
  int64_t* token_ids;
  Status* status;
};

// What a call says about one of its rows.
struct RowInput {
  TOKENRACE_SHARED RowInput(const SampleCall& call, int64_t row)
      : call(call), row(row), sequence(call.sequences ? call.sequences[row] : row) {}

  TOKENRACE_SHARED const RowSettings& settings() const { return call.settings[sequence]; }
  TOKENRACE_SHARED uint32_t position() const { return static_cast<uint32_t>(call.positions[row]); }
  TOKENRACE_SHARED int32_t drafted() const {
    return call.drafted ? static_cast<int32_t>(call.drafted[row]) : -1;
  }
  TOKENRACE_SHARED Span held_back() const {
    return call.output_lengths[row] < settings().min_tokens ? settings().held_back : Span{};
  }
  TOKENRACE_SHARED bool lists_ids() const {
    return settings().allowed.length > 0 || settings().banned.length > 0 ||
           settings().biased.length > 0 || held_back().length > 0;
  }

  TOKENRACE_SHARED uint32_t* scratch() const { return call.scratch + row * call.scratch_stride; }

  TOKENRACE_SHARED const int32_t* history() const {
    return call.history + sequence * call.history_stride;
  }
  // Only the repetition penalty looks at the prompt.
  TOKENRACE_SHARED int64_t history_start() const {
    return settings().repetition_penalty == 1 ? output_start() : 0;
  }
  TOKENRACE_SHARED int64_t output_start() const { return call.prompt_lengths[sequence]; }
  TOKENRACE_SHARED int64_t history_end() const { return output_start() + call.output_lengths[row]; }

  const SampleCall& call;
  int64_t row;
  int64_t sequence;
};

}  // namespace tokenrace
