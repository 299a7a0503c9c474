// What llama_sampler_sample does for each row, less the model that it takes the logits from.
#include <omp.h>
#include <stddef.h>
#include <stdint.h>

// The layouts of llama_token_data and llama_token_data_array.
struct Token {
  int32_t id;
  float logit;
  float p;
};

struct Candidates {
  Token* data;
  size_t size;
  int64_t selected;
  bool sorted;
};

extern "C" void sample_rows(void (*apply)(void*, Candidates*), void** chains, const float* logits,
                            int32_t rows, int32_t vocab_size, Token* scratch, int64_t* token_ids) {
  for (int32_t row = 0; row < rows; ++row, logits += vocab_size) {
    for (int32_t id = 0; id < vocab_size; ++id) scratch[id] = {id, logits[id], 0.0f};
    Candidates candidates = {scratch, static_cast<size_t>(vocab_size), -1, false};
    apply(chains[row], &candidates);
    token_ids[row] = candidates.data[candidates.selected].id;
  }
}

// The same on the threads of llama.cpp's own pool. `scratch` holds a row for each thread.
extern "C" void sample_rows_on_threads(void (*apply)(void*, Candidates*), void** chains,
                                       const float* logits, int32_t rows, int32_t vocab_size,
                                       Token* scratch, int64_t* token_ids, int32_t threads) {
  const size_t width = vocab_size;
#pragma omp parallel for num_threads(threads) schedule(dynamic) if (rows > 1)
  for (int32_t row = 0; row < rows; ++row) {
    Token* own = scratch + omp_get_thread_num() * width;
    sample_rows(apply, chains + row, logits + row * width, 1, vocab_size, own, token_ids + row);
  }
}
