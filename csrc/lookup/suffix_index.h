// Drafts what most often followed a text's last tokens, in any text (after SuffixDecoding, arXiv
// 2411.04975). Tokens lie in a ring, and hash chains link those that end the same context, as in
// LZ77. Each such earlier place is a witness, which votes for the token that followed it.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <utility>

namespace tokenrace {

using Token = uint32_t;
using Position = uint32_t;  // counts the tokens added, and wraps; 0 is none

constexpr int kMaxDraft = 64;
constexpr float kMinChance = 0.08f;

// The tokens of context in each chain. Each text has a first chain of its own, so that other texts
// cannot crowd out its prompt.
constexpr int kChains = 5;
constexpr int kContexts[kChains] = {1, 8, 4, 2, 1};

constexpr uint64_t mix(uint64_t x) {
  x = (x + 1) * 0x9e3779b97f4a7c15;
  x = (x ^ x >> 32) * 0xd6e8feb86659fd93;
  return x ^ x >> 32;
}

// Rolling hashes of the last tokens. Each token shifts the older ones toward the top, and out.
struct Context {
  uint64_t hashes[kChains];
  uint64_t history;  // 4 bits for each of 16 tokens, so that one XOR compares two contexts
  Token last;

  void push(Token token) {
    for (int c = 0; c < kChains; ++c) {
      hashes[c] = (kContexts[c] > 1 ? hashes[c] << 64 / kContexts[c] : 0) + mix(token);
    }
    history = history << 4 | mix(token) >> 60;
    last = token;
  }
};

// One sequence. It starts as zeros.
struct Text {
  Context context;
  uint32_t id;
  Position tail;
  int32_t drafted;  // the last draft stays until the next tokens show how good it was
  Token draft[kMaxDraft];
  uint8_t kinds[kMaxDraft];
};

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

// The witnesses that name one token.
struct Vote {
  Token token;
  float weight, share;
  int match, voters;
  bool own;

  static constexpr int kKinds = 6 * 4 * 2 * 2;
  int kind() const {
    const int length = (match > 1) + (match > 2) + (match > 4) + (match > 8) + (match > 15);
    const int majority = (share > 0.4f) + (share > 0.6f) + (share > 0.9f);
    return ((length * 4 + majority) * 2 + (voters > 1)) * 2 + own;
  }
  // The chance before anything is known of the work: a logistic fit to chat, JSON and code.
  float prior() const { return 1 / (1 + std::exp(5 - 4 * share - 0.6f * std::log(weight))); }
};

// Fading counts of how often one kind of vote was right.
struct HitRate {
  float hits, trials;

  void record(bool hit) {
    hits = hits * 0.98f + hit;
    trials = trials * 0.98f + 1;
  }
  float chance(float prior) const { return (hits + 4 * prior) / (trials + 4); }
};

// It lies at the start of `bytes(capacity)` zeros, and its ring and hash tables follow it.
class alignas(8) SuffixIndex {
 public:
  static uint64_t bytes(uint64_t capacity) {
    return sizeof(SuffixIndex) + capacity * sizeof(Node) +
           kChains * buckets(capacity) * sizeof(Position);
  }

  // The capacity is a power of two. Positions first wrap when the ring does, so that tests see it.
  explicit SuffixIndex(uint32_t capacity) : capacity_(capacity), newest_(-capacity) {}

  void extend(Text& text, const Token* tokens, int count) {
    for (int i = 0; i < std::min(text.drafted, count); ++i) {
      const bool hit = tokens[i] == text.draft[i];
      rates_[text.kinds[i]].record(hit);
      if (!hit) break;
    }
    text.drafted = 0;
    const int start = text.tail ? 0 : shared_prefix(tokens, count);
    if (!text.tail) text.id = ++texts_;
    // The hash tables are too large for the processor's cache, so a prompt prefetches.
    Context ahead = text.context;
    for (int i = start, fetched = start; i < count; ++i) {
      for (; fetched < std::min(count, i + 8); ++fetched) {
        ahead.push(tokens[fetched]);
        for (int c = 0; c < kChains; ++c) __builtin_prefetch(&head(text, ahead, c));
      }
      append(text, tokens[i]);
    }
  }

  // Returns how many tokens it wrote. A chance is that of a token and all before it.
  int draft(Text& text, int most, Token* tokens, float* chances) {
    Witnesses witnesses;
    Context context = text.context;
    float chance = 1;
    bool settled = false;  // on a long match, to which a new search would add little
    int count = 0;
    for (text.drafted = 0; text.tail && count < std::min(most, kMaxDraft); ++count) {
      if (!settled) gather(text, context, witnesses);
      if (!witnesses.count) break;
      const Vote vote = winner(witnesses);
      // A token that is too unlikely is still scored, or its kind could never recover.
      text.draft[count] = vote.token;
      text.kinds[count] = vote.kind();
      ++text.drafted;
      chance *= rates_[vote.kind()].chance(vote.prior());
      if (chance < kMinChance) break;
      tokens[count] = vote.token;
      chances[count] = chance;
      context.push(vote.token);
      advance(text, vote.token, witnesses);
      settled = witnesses.count && vote.match >= 8;
    }
    return count;
  }

 private:
  static constexpr int kDepth = 8;  // places visited in each chain
  static constexpr int kMaxWitnesses = 16;
  static constexpr int kBlockTokens = 128, kPrefixes = 4096;

  struct Node {
    uint64_t history;
    Token token;
    uint32_t text;
    Position after;  // the next token of its text, which is newer and so outlives it
    Position older[kChains];
  };

  struct Witnesses {
    Witness all[kMaxWitnesses];
    int count = 0;

    Witness* begin() { return all; }
    Witness* end() { return all + count; }
  };

  // A text's first blocks, all of whose tokens were added after `since`.
  struct Prefix {
    uint32_t hash;
    Position since;
  };

  // A link that is 2^32 tokens old passes too. It leads to a real token, so only a draft suffers.
  bool holds(Position at) const { return at && newest_ - at < capacity_; }
  static uint64_t buckets(uint64_t capacity) { return 2 * capacity / kChains + 1; }
  Node* ring() { return reinterpret_cast<Node*>(this + 1); }
  Node& node(Position at) { return ring()[at & (capacity_ - 1)]; }
  Position& head(const Text& text, const Context& context, int chain) {
    // Each chain has its own table, since a search follows only that chain's links.
    Position* table = reinterpret_cast<Position*>(ring() + capacity_) + chain * buckets(capacity_);
    const uint32_t key = mix(context.hashes[chain] + (chain ? 0 : text.id));
    return table[key * buckets(capacity_) >> 32];
  }

  // How many first tokens to leave out, since another text brought them lately. Copies of a long
  // prompt would flush the ring. The last shared block stays, as the context of what follows.
  int shared_prefix(const Token* tokens, int count) {
    int shared = 0;
    uint64_t hash = 0;
    Position since = newest_;
    for (int start = 0; start <= count - kBlockTokens; start += kBlockTokens) {
      for (int i = 0; i < kBlockTokens; ++i) hash = mix(hash + tokens[start + i]);
      Prefix& prefix = prefixes_[hash % kPrefixes];
      if (prefix.hash == hash >> 32 && newest_ - prefix.since < capacity_ / 2) {
        shared = start;
        since = prefix.since;
      }
      prefix = {static_cast<uint32_t>(hash >> 32), since};
    }
    return shared;
  }

  // A token joins the chains once another follows it, or the tails of a batch would fill them.
  void append(Text& text, Token token) {
    if (!++newest_) ++newest_;
    if (holds(text.tail)) {
      Node& tail = node(text.tail);
      tail.after = newest_;
      for (int c = 0; c < kChains; ++c) {
        tail.older[c] = std::exchange(head(text, text.context, c), text.tail);
      }
    }
    text.tail = newest_;
    text.context.push(token);
    node(newest_) = {text.context.history, token, text.id, 0, {}};
  }

  // Finds the token that followed a witness, if one did. The draft follows its own text's tail.
  bool find_next(const Text& text, Witness& witness) {
    if (witness.at == text.tail) {
      if (witness.copied >= text.drafted) return false;
      witness.next = text.draft[witness.copied];
      return true;
    }
    const Position after = node(witness.at).after;
    if (after) witness.next = node(after).token;
    return after;
  }

  // Adds the latest places that end like the context.
  void gather(const Text& text, const Context& context, Witnesses& witnesses) {
    for (int c = 0; c < kChains; ++c) {
      Position at = head(text, context, c);
      for (int i = 0; i < kDepth && holds(at) && witnesses.count < kMaxWitnesses; ++i) {
        const Node& found = node(at);
        const auto is_here = [&](const Witness& other) { return other.at == at; };
        if (found.token == context.last &&
            std::none_of(witnesses.begin(), witnesses.end(), is_here)) {
          Witness witness{at, 0, found.history ^ context.history, found.text == text.id, 0};
          if (find_next(text, witness)) witnesses.all[witnesses.count++] = witness;
        }
        at = found.older[c];
      }
    }
  }

  static Vote winner(Witnesses& witnesses) {
    Vote votes[kMaxWitnesses];
    Vote* end = votes;
    float total = 0;
    for (const Witness& witness : witnesses) {
      Vote* vote = std::find_if(votes, end, [&](const Vote& v) { return v.token == witness.next; });
      if (vote == end) *end++ = {witness.next, 0, 0, 0, 0, false};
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

  // Keeps the witnesses that voted for the token, each one place further on.
  void advance(const Text& text, Token token, Witnesses& witnesses) {
    int kept = 0;
    for (Witness witness : witnesses) {
      if (witness.next != token) continue;
      if (witness.at == text.tail) {
        ++witness.copied;
      } else {
        witness.at = node(witness.at).after;
      }
      witness.differs <<= 4;
      if (find_next(text, witness)) witnesses.all[kept++] = witness;
    }
    witnesses.count = kept;
  }

  const uint32_t capacity_;
  Position newest_;
  uint32_t texts_ = 0;
  HitRate rates_[Vote::kKinds] = {};
  Prefix prefixes_[kPrefixes] = {};
};

}  // namespace tokenrace
