// What Python hands to a sampler kernel. engine/sampling/packing.py mirrors these structures.
#pragma once

#include <cstdint>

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
  Span biased;         // distinct ids
  int32_t first_bias;  // where the values for `biased` start in SampleCall::biases
};

// Python has checked that every id in here is below vocab_size. Strides count elements.
struct SampleCall {
  const void* logits;
  int64_t rows;
  int64_t row_stride;
  int64_t column_stride;
  int32_t vocab_size;
  Dtype dtype;
  const RowSettings* settings;
  const int32_t* listed_ids;
  const float* biases;
  const int32_t* history;  // a row's prompt, then its output; read only if the row has a penalty
  int64_t history_stride;
  const int64_t* prompt_lengths;
  const int64_t* output_lengths;
  const int64_t* positions;
  const uint32_t* bitmask;  // may be null
  int64_t bitmask_stride;
  int64_t* token_ids;
  Status* status;
};

}  // namespace tokenrace
