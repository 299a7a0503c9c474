// Drafts what most often followed a text's last tokens, in any text (after SuffixDecoding, arXiv
// 2411.04975). Tokens lie in a ring, and hash chains link those that end the same context, as in
// LZ77. Each such earlier place is a witness, which votes for the token that followed it.
// A text that copies another with changes casts one more vote (edits.h).
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "lookup/edits.h"
#include "lookup/ring.h"
#include "lookup/vote.h"

namespace tokenrace {

constexpr int kMaxDraft = 64;
constexpr float kMinChance = 0.08f;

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
  Copy copy;
};

// It lies at the start of `bytes(capacity)` zeros, and its ring and hash tables follow it.
class alignas(8) SuffixIndex {
 public:
  static uint64_t bytes(uint64_t capacity) {
    return sizeof(SuffixIndex) + capacity * sizeof(Node) +
           kChains * buckets(capacity) * sizeof(Position);
  }

  // The capacity is a power of two. Positions first wrap when the ring does, so that tests see it.
  explicit SuffixIndex(uint32_t capacity)
      : ring_{capacity, -capacity, reinterpret_cast<Node*>(this + 1)} {}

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
      const Position before = text.tail;
      append(text, tokens[i]);
      if (count - i <= kFollowed) follow(text, before, tokens[i]);
    }
  }

  // Returns how many tokens it wrote. A chance is that of a token and all before it.
  int draft(Text& text, int most, Token* tokens, float* chances) {
    Witnesses witnesses;
    Context context = text.context;
    Copy copy = text.copy;
    float chance = 1;
    bool settled = false;  // on a long match, to which a new search would add little
    int count = 0;
    for (text.drafted = 0; text.tail && count < std::min(most, kMaxDraft); ++count) {
      if (!settled) gather(text, context, witnesses);
      const Guess guess = copy.guess(ring_);
      if (!witnesses.count && !guess.reason) break;
      const Vote vote = winner(witnesses, guess);
      // A token that is too unlikely is still scored, or its kind could never recover.
      text.draft[count] = vote.token;
      text.kinds[count] = vote.kind();
      ++text.drafted;
      chance *= rates_[vote.kind()].chance(vote.prior());
      if (chance < kMinChance) break;
      tokens[count] = vote.token;
      chances[count] = chance;
      context.push(vote.token);
      copy.push(ring_, vote.token);
      advance(text, vote.token, witnesses);
      settled = witnesses.count && vote.match >= 8;
    }
    return count;
  }

 private:
  static constexpr int kDepth = 8;       // places visited in each chain
  static constexpr int kFollowed = 128;  // a prompt's last tokens, where a reply may have begun
  static constexpr int kBlockTokens = 128, kPrefixes = 4096;

  // A text's first blocks, all of whose tokens were added after `since`.
  struct Prefix {
    uint32_t hash;
    Position since;
  };

  static uint64_t buckets(uint64_t capacity) { return 2 * capacity / kChains + 1; }
  Position& head(const Text& text, const Context& context, int chain) {
    // Each chain has its own table, since a search follows only that chain's links.
    Position* table =
        reinterpret_cast<Position*>(ring_.nodes + ring_.capacity) + chain * buckets(ring_.capacity);
    const uint32_t key = mix(context.hashes[chain] + (chain ? 0 : text.id));
    return table[key * buckets(ring_.capacity) >> 32];
  }

  // How many first tokens to leave out, since another text brought them lately. Copies of a long
  // prompt would flush the ring. The last shared block stays, as the context of what follows.
  int shared_prefix(const Token* tokens, int count) {
    int shared = 0;
    uint64_t hash = 0;
    Position since = ring_.newest;
    for (int start = 0; start <= count - kBlockTokens; start += kBlockTokens) {
      for (int i = 0; i < kBlockTokens; ++i) hash = mix(hash + tokens[start + i]);
      Prefix& prefix = prefixes_[hash % kPrefixes];
      if (prefix.hash == hash >> 32 && ring_.newest - prefix.since < ring_.capacity / 2) {
        shared = start;
        since = prefix.since;
      }
      prefix = {static_cast<uint32_t>(hash >> 32), since};
    }
    return shared;
  }

  // A token joins the chains once another follows it, or the tails of a batch would fill them.
  void append(Text& text, Token token) {
    if (!++ring_.newest) ++ring_.newest;
    if (ring_.holds(text.tail)) {
      Node& tail = ring_[text.tail];
      tail.after = ring_.newest;
      for (int c = 0; c < kChains; ++c) {
        tail.older[c] = std::exchange(head(text, text.context, c), text.tail);
      }
    }
    text.tail = ring_.newest;
    text.context.push(token);
    ring_[ring_.newest] = {text.context.history, token, text.id, 0, {}};
  }

  // A text that copies nothing starts to, from the latest place that had the same 8 tokens.
  void follow(Text& text, Position before, Token token) {
    if (text.copy.lost() && ring_.holds(before)) {
      const Position at = ring_[before].older[1];
      if (ring_.holds(at) && uint32_t(ring_[at].history ^ ring_[before].history) == 0) {
        text.copy.start(at, ring_[at].text == text.id);
      }
    }
    text.copy.push(ring_, token);
  }

  // Finds the token that followed a witness, if one did. The draft follows its own text's tail.
  bool find_next(const Text& text, Witness& witness) {
    if (witness.at == text.tail) {
      if (witness.copied >= text.drafted) return false;
      witness.next = text.draft[witness.copied];
      return true;
    }
    const Position after = ring_[witness.at].after;
    if (after) witness.next = ring_[after].token;
    return after;
  }

  // Adds the latest places that end like the context.
  void gather(const Text& text, const Context& context, Witnesses& witnesses) {
    for (int c = 0; c < kChains; ++c) {
      Position at = head(text, context, c);
      for (int i = 0; i < kDepth && ring_.holds(at) && witnesses.count < kMaxWitnesses; ++i) {
        const Node& found = ring_[at];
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

  // Keeps the witnesses that voted for the token, each one place further on.
  void advance(const Text& text, Token token, Witnesses& witnesses) {
    int kept = 0;
    for (Witness witness : witnesses) {
      if (witness.next != token) continue;
      if (witness.at == text.tail) {
        ++witness.copied;
      } else {
        witness.at = ring_[witness.at].after;
      }
      witness.differs <<= 4;
      if (find_next(text, witness)) witnesses.all[kept++] = witness;
    }
    witnesses.count = kept;
  }

  Ring ring_;
  uint32_t texts_ = 0;
  HitRate rates_[Vote::kKinds] = {};
  Prefix prefixes_[kPrefixes] = {};
};

}  // namespace tokenrace
