// Follows a text that copies an earlier one with changes. It keeps its place in the source across
// a change, and expects the same change where the same token comes up again.
#pragma once

#include <algorithm>

#include "lookup/ring.h"

namespace tokenrace {

// The token that a copy expects next, and why.
struct Guess {
  enum Reason { kNone, kResumed, kInStep, kSteady, kEdited, kReasons } reason;
  Token token;
  bool own;
};

// It starts as zeros, which is no place in any source.
class Copy {
 public:
  bool lost() const { return !at_; }
  void start(Position source, bool own) {
    at_ = sure_ = source, own_ = own;
    copied_ = 0, run_ = kSure, strayed_ = 0;
  }

  Guess guess(const Ring& ring) const {
    const Position next = ring.after(at_);
    if (!next) return {};
    const Token token = ring[next].token;
    if (const Edit* edit = under_way(token)) return {Guess::kEdited, edit->tokens[strayed_], own_};
    if (strayed_) return {};
    return {Guess::Reason(Guess::kResumed + (run_ >= kSure) + (run_ >= kLong)), token, own_};
  }

  void push(const Ring& ring, Token token) {
    const Position next = ring.after(at_);
    const Edit* edit = next ? under_way(ring[next].token) : nullptr;
    if (next && !strayed_ && token == ring[next].token) {
      if (edit) edits_[token % kEdits] = {};  // the token was kept, so its edit is no rule
      at_ = next, ++copied_;
      if (++run_ >= kSure) sure_ = at_;
    } else if (edit && token == edit->tokens[strayed_]) {
      typed_[strayed_++] = token;
      if (strayed_ < edit->added) return;
      for (unsigned i = 0; i < edit->removed; ++i) at_ = ring.after(at_);
      sure_ = at_, strayed_ = 0;
    } else if (!next || copied_ < kLong) {
      at_ = 0;  // a short copy was a stock phrase, and is not worth resuming
    } else if (!resume(ring, token)) {
      if (strayed_ == kMaxEdit) at_ = 0;
      if (at_) typed_[strayed_++] = token;
    }
  }

 private:
  static constexpr unsigned kSure = 2, kLong = 8, kReach = 16, kMaxEdit = 4;  // in tokens
  static constexpr unsigned kEdits = 32;

  // `removed` tokens of the source, from `first` on, became `added` others.
  struct Edit {
    Token first;
    unsigned removed, added;
    Token tokens[kMaxEdit];
  };

  // The known edit of this token, if the text's new tokens so far begin it.
  const Edit* under_way(Token first) const {
    const Edit& edit = edits_[first % kEdits];
    if (edit.first != first || strayed_ >= edit.added) return nullptr;
    return std::equal(typed_, typed_ + strayed_, edit.tokens) ? &edit : nullptr;
  }

  // Goes to the nearest place that has the token, and notes what replaced the tokens before it.
  bool resume(const Ring& ring, Token token) {
    at_ = sure_;  // one token alone may have matched by accident
    Position place = ring.after(at_);
    for (unsigned skipped = 0; place && skipped < kReach; ++skipped, place = ring.after(place)) {
      if (ring[place].token != token) continue;
      if (run_ >= kSure && strayed_ && skipped && skipped <= kMaxEdit) {
        const Token first = ring[ring.after(at_)].token;
        Edit& edit = edits_[first % kEdits] = {first, skipped, strayed_, {}};
        std::copy_n(typed_, strayed_, edit.tokens);
      }
      at_ = place, run_ = 1, strayed_ = 0;
      return true;
    }
    return false;
  }

  Position at_, sure_;     // the last token copied, and the last to end kSure in a row
  unsigned copied_, run_;  // tokens in all, and in a row
  unsigned strayed_;       // new tokens since then, which `typed_` holds
  Token typed_[kMaxEdit];
  bool own_;  // the source is the text itself
  Edit edits_[kEdits];
};

}  // namespace tokenrace
