// Drafts what most often followed a text's last tokens, in any text (after SuffixDecoding, arXiv
// 2411.04975). Tokens lie in a ring, and hash chains link those that end the same context, as in
// LZ77. Each such earlier place is a witness, which votes for the token that followed it.
#pragma once

#include <algorithm>
#include <cstdint>

namespace tokenrace {

using Token = uint32_t;
using Position = uint32_t;  // counts the tokens added, and wraps; 0 is none

constexpr int kMaxDraft = 64;
constexpr float kMinChance = 0.08f;

// The tokens of context in each chain. The first chain is apart for each text, so that others
// cannot crowd out a text's own prompt.
constexpr int kChains = 5;
constexpr int kContexts[kChains] = {1, 16, 4, 2, 1};
constexpr int kMaxMatch = 16;

constexpr uint64_t mix(uint64_t x) {
  x = (x + 1) * 0x9e3779b97f4a7c15;
  x = (x ^ x >> 32) * 0xd6e8feb86659fd93;
  return x ^ x >> 32;
}

// Rolling hashes of the last tokens. Each token shifts the older ones toward the top, and out.
struct Context {
  uint64_t hashes[kChains];
  Token last;

  void push(Token token) {
    for (int c = 0; c < kChains; ++c) {
      hashes[c] = (kContexts[c] > 1 ? hashes[c] << 64 / kContexts[c] : 0) + mix(token);
    }
    last = token;
  }
  // Two histories agree in 4 low bits for each last token that they share, and rarely in more.
  uint64_t history() const { return hashes[1]; }
};

// One sequence. It starts as zeros.
struct Text {
  Context context;
  uint32_t id;
  Position tail;
  int32_t drafted;  // the last draft, until the next tokens show how good it was
  Token draft[kMaxDraft];
  uint8_t kinds[kMaxDraft];
};

// It lies at the start of `bytes(capacity)` zeros, and its ring and hash table follow it.
class SuffixIndex {
 public:
  static uint64_t bytes(uint64_t capacity) {
    return sizeof(SuffixIndex) + capacity * (sizeof(Node) + 2 * sizeof(Position));
  }

  // The capacity is a power of two. Positions wrap as soon as the ring does, where tests see it.
  explicit SuffixIndex(uint32_t capacity) : capacity_(capacity), newest_(-capacity) {}

  void extend(Text& text, const Token* tokens, int64_t count) {
    if (!count) return;
    for (int i = 0; i < std::min<int64_t>(text.drafted, count); ++i) {
      const bool hit = tokens[i] == text.draft[i];
      rates_[text.kinds[i]].record(hit);
      if (!hit) break;
    }
    text.drafted = 0;
    int64_t start = 0;
    if (!text.id) {
      text.id = ++texts_;
      start = shared_prefix(tokens, count);
    }
    for (int64_t i = start; i < count; ++i) append(text, tokens[i]);
  }

  // Returns how many tokens it wrote. A chance is that of a token and all before it.
  int draft(Text& text, int most, Token* tokens, float* chances) {
    Witnesses witnesses;
    Context context = text.context;
    float chance = 1;
    bool settled = false;
    int count = 0;
    for (text.drafted = 0; text.id && count < std::min(most, kMaxDraft); ++count) {
      if (!settled) gather(text, context, witnesses);
      if (!witnesses.count) break;
      const Vote vote = tally(witnesses);
      // A token that is too unlikely is still scored, or its kind could never recover.
      text.draft[count] = vote.token;
      text.kinds[count] = vote.kind();
      ++text.drafted;
      chance *= rates_[vote.kind()].estimate(vote.prior());
      if (chance < kMinChance) break;
      tokens[count] = vote.token;
      chances[count] = chance;
      context.push(vote.token);
      advance(text, vote.token, witnesses);
      settled = witnesses.count && vote.match >= 8 && vote.share > 0.9f;
    }
    return count;
  }

 private:
  static constexpr int kDepth = 8;  // places visited in each chain
  static constexpr int kMaxWitnesses = 32;
  static constexpr int kBlock = 128, kBlocks = 8192;

  struct Node {
    uint64_t history;
    Token token;
    uint32_t text;
    Position after;  // the next token of its text
    Position older[kChains];
  };

  struct Witness {
    Position at;
    int copied;  // tokens of the draft that it has passed, if it reached the end of its own text
    int match;
    bool own;
    Token next;

    float weight() const { return match * match * (own ? 4 : 1); }
  };

  struct Witnesses {
    Witness all[kMaxWitnesses];
    int count = 0;

    Witness* begin() { return all; }
    Witness* end() { return all + count; }
  };

  struct Vote {
    Token token;
    float share;
    int match, voters;
    bool own;

    int kind() const {
      const int length = (match > 1) + (match > 2) + (match > 4) + (match > 8) + (match > 15);
      return ((length * 4 + (share > 0.4f) + (share > 0.6f) + (share > 0.9f)) * 2 + own) * 2 +
             (voters > 1);
    }
    float prior() const { return share * match / (match + (voters > 1 ? 1.5f : 3)); }
  };

  // Fading counts of how often one kind of vote was right.
  struct Rate {
    float hits, trials;

    void record(bool hit) {
      hits = hits * 0.99f + hit;
      trials = trials * 0.99f + 1;
    }
    float estimate(float prior) const { return (hits + 4 * prior) / (trials + 4); }
  };

  struct Block {
    uint32_t hash;  // of a text up to the end of the block
    Position at;
  };

  // A link that is 2^32 tokens old passes too. It leads to a real token, so only a draft suffers.
  bool holds(Position at) const { return at && newest_ - at < capacity_; }
  Node* ring() { return reinterpret_cast<Node*>(this + 1); }
  Node& node(Position at) { return ring()[at & (capacity_ - 1)]; }
  Position& head(const Text& text, const Context& context, int chain) {
    const uint64_t key = mix(context.hashes[chain] + (chain ? chain : uint64_t{text.id} << 32));
    return reinterpret_cast<Position*>(ring() + capacity_)[key & (2 * capacity_ - 1)];
  }

  // How many first tokens to leave out, since another text brought them lately. Copies of a long
  // prompt would flush the ring. The last shared block stays, as the context of what follows.
  int64_t shared_prefix(const Token* tokens, int64_t count) {
    int64_t shared = 0;
    uint64_t hash = 0;
    for (int64_t start = 0; start + kBlock <= count; start += kBlock) {
      for (int i = 0; i < kBlock; ++i) hash = hash * 0x9e3779b97f4a7c15 + mix(tokens[start + i]);
      Block& block = blocks_[mix(hash) % kBlocks];
      if (block.hash == hash >> 32 && newest_ - block.at < capacity_ / 2 &&
          shared + kBlock >= start) {
        shared = start;
      } else {
        block = {uint32_t(hash >> 32), newest_};
      }
    }
    return shared;
  }

  void append(Text& text, Token token) {
    if (!++newest_) ++newest_;
    if (holds(text.tail)) node(text.tail).after = newest_;
    text.tail = newest_;
    text.context.push(token);
    Node& added = node(newest_) = {text.context.history(), token, text.id, 0, {}};
    for (int c = 0; c < kChains; ++c) {
      Position& latest = head(text, text.context, c);
      added.older[c] = latest;
      latest = newest_;
    }
  }

  // Finds the token that followed a witness, if one did. The draft follows its own text's tail.
  bool look_ahead(const Text& text, Witness& witness) {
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
          const uint64_t differs = found.history ^ context.history();
          const int match = differs ? std::max(1, __builtin_ctzll(differs) / 4) : kMaxMatch;
          Witness witness{at, 0, match, found.text == text.id, 0};
          if (look_ahead(text, witness)) witnesses.all[witnesses.count++] = witness;
        }
        at = found.older[c];
      }
    }
  }

  static Vote tally(Witnesses& witnesses) {
    Vote votes[kMaxWitnesses];
    Vote* end = votes;
    float total = 0;
    for (const Witness& witness : witnesses) {
      Vote* vote = std::find_if(votes, end, [&](const Vote& v) { return v.token == witness.next; });
      if (vote == end) *end++ = {witness.next, 0, 0, 0, false};
      vote->share += witness.weight();
      vote->match = std::max(vote->match, witness.match);
      vote->voters += 1;
      vote->own |= witness.own;
      total += witness.weight();
    }
    Vote best = *std::max_element(votes, end, [](auto& a, auto& b) { return a.share < b.share; });
    best.share /= total;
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
      witness.match = std::min(witness.match + 1, kMaxMatch);
      if (look_ahead(text, witness)) witnesses.all[kept++] = witness;
    }
    witnesses.count = kept;
  }

  alignas(Node) const uint32_t capacity_;
  Position newest_;
  uint32_t texts_ = 0;
  Rate rates_[256] = {};
  Block blocks_[kBlocks] = {};
};

}  // namespace tokenrace
