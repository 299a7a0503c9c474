// The C interface that engine/spec_decode/suffix_index.py calls. The caller owns all memory.
#include <new>

#include "common/visibility.h"
#include "lookup/suffix_index.h"

using tokenrace::SuffixIndex;
using tokenrace::Text;
using tokenrace::Token;

TOKENRACE_EXPORT int32_t tokenrace_text_bytes() { return sizeof(Text); }

TOKENRACE_EXPORT int32_t tokenrace_index_bytes(int32_t capacity) {
  return SuffixIndex::bytes(capacity);
}

TOKENRACE_EXPORT void tokenrace_index_init(void* zeros, int32_t capacity) {
  new (zeros) SuffixIndex(capacity);
}

TOKENRACE_EXPORT void tokenrace_index_extend(SuffixIndex* index, Text* text, const Token* tokens,
                                             int32_t count) {
  index->extend(*text, tokens, count);
}

TOKENRACE_EXPORT int32_t tokenrace_index_draft(SuffixIndex* index, Text* text, int32_t most,
                                               Token* tokens, float* chances) {
  return index->draft(*text, most, tokens, chances);
}
