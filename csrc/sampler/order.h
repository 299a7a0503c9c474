// Tokens have one total order: logit descending, then id ascending. Every filter keeps a prefix.
#pragma once

#include "common/qualifiers.h"
#include "common/standard.h"

namespace tokenrace {

struct Token {
  float logit;
  int32_t id;
};

// A prefix of the order: the tokens above `logit`, and those at it whose id is below `end`.
// The default holds every token but the masked ones.
struct Prefix {
  float logit = -FLT_MAX;
  int32_t end = INT32_MAX;
};

TOKENRACE_SHARED Prefix before(Token token) { return {token.logit, token.id}; }

TOKENRACE_SHARED bool holds(Prefix prefix, Token token) {
  return token.logit > prefix.logit || (token.logit == prefix.logit && token.id < prefix.end);
}

TOKENRACE_SHARED Prefix shorter(Prefix a, Prefix b) {
  return a.logit > b.logit || (a.logit == b.logit && a.end < b.end) ? a : b;
}

// More than the relative error of a quick weight or a sum of them. A bound that is widened by it
// never changes a result.
constexpr float kSlack = 1.0001f;

TOKENRACE_SHARED float weight(float logit, float max, float temperature) {
  return expf((logit - max) / temperature);
}

// weight >= min_p, solved for the logit and rounded up.
TOKENRACE_SHARED Prefix min_p_prefix(double min_p, float max, float temperature) {
  if (min_p == 0) return {};
  const double least = fmax(max + temperature * log(min_p), -double{FLT_MAX});
  const float rounded = static_cast<float>(least);
  return {rounded < least ? nextafterf(rounded, INFINITY) : rounded};
}

}  // namespace tokenrace
