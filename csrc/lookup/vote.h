// How witnesses choose a token, and how likely that token is.
#pragma once

#include <algorithm>
#include <cmath>

#include "lookup/edits.h"

namespace tokenrace {

constexpr int kMaxWitnesses = 16;
// By reason. A witness's longest match weighs 256, and an edit must outvote a few of those.
constexpr float kGuessWeights[Guess::kReasons] = {0, 32, 192, 512, 1024};

struct Witness {
  Position at;
  int copied;        // how far it is into the draft, once it has reached its own text's tail
  uint64_t differs;  // its history XOR the draft's
  bool own;
  Token next;

  int match() const { return differs ? __builtin_ctzll(differs) / 4 : 16; }
  // Tokens that agree beyond the match count too, so that a copy goes on past a changed word.
  float weight() const {
    const uint64_t pairs = differs | differs >> 1;
    const uint64_t unlike = (pairs | pairs >> 2) & 0x1111111111111111;
    return match() * (16 - __builtin_popcountll(unlike)) * (own ? 2 : 1);
  }
};

struct Witnesses {
  Witness all[kMaxWitnesses];
  int count = 0;

  Witness* begin() { return all; }
  Witness* end() { return all + count; }
};

// The witnesses that name one token.
struct Vote {
  Token token;
  float weight, share;
  int match, voters;
  bool own;
  Guess guess;  // the copy's, if it names this token

  static constexpr int kPlainKinds = 6 * 4 * 2 * 2, kKinds = kPlainKinds + Guess::kReasons * 4 * 2;
  static_assert(kKinds <= 256, "a text keeps a kind in a byte");
  int kind() const {
    const int length = (match > 1) + (match > 2) + (match > 4) + (match > 8) + (match > 15);
    const int majority = (share > 0.4f) + (share > 0.6f) + (share > 0.9f);
    if (guess.reason) return kPlainKinds + (guess.reason * 4 + majority) * 2 + guess.own;
    return ((length * 4 + majority) * 2 + (voters > 1)) * 2 + own;
  }
  // The chance before anything is known of the work: a logistic fit to chat, JSON and code.
  float prior() const {
    const bool doubtful = guess.reason == Guess::kResumed || guess.reason == Guess::kEdited ||
                          (guess.reason && !guess.own);
    return 1 / (1 + std::exp(5 + doubtful - 4 * share - 0.6f * std::log(weight)));
  }
};

inline Vote winner(Witnesses& witnesses, const Guess& guess) {
  Vote votes[kMaxWitnesses + 1];
  Vote* end = votes;
  float total = kGuessWeights[guess.reason] * (guess.own ? 2 : 1);
  if (guess.reason) *end++ = {guess.token, total, 0, 0, 0, false, guess};
  for (const Witness& witness : witnesses) {
    Vote* vote = std::find_if(votes, end, [&](const Vote& v) { return v.token == witness.next; });
    if (vote == end) *end++ = {witness.next, 0, 0, 0, 0, false, {}};
    vote->weight += witness.weight();
    vote->match = std::max(vote->match, witness.match());
    vote->voters += 1;
    vote->own |= witness.own;
    total += witness.weight();
  }
  Vote best = *std::max_element(votes, end, [](auto& a, auto& b) { return a.weight < b.weight; });
  best.share = best.weight / total;
  return best;
}

// Fading counts of how often one kind of vote was right.
struct HitRate {
  float hits, trials;

  void record(bool hit) {
    hits = hits * 0.98f + hit;
    trials = trials * 0.98f + 1;
  }
  float chance(float prior) const { return (hits + 4 * prior) / (trials + 4); }
};

}  // namespace tokenrace
