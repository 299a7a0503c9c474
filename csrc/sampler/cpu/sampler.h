// The fused CPU sampler. engine/sampling/reference.py states what it must return.
#pragma once

#include "sampler/cpu/nucleus.h"
#include "sampler/cpu/race.h"
#include "sampler/cpu/row.h"
#include "sampler/cpu/shortlist.h"
#include "sampler/cpu/top_k.h"

namespace tokenrace {

template <class Element>
class Sampler {
 public:
  explicit Sampler(const SampleCall& call) : call_(call), row_(call), race_(row_.padded_blocks()) {}

  void sample(int64_t index) {
    const RowInput input(call_, index);
    const RowSettings& settings = input.settings();
    race_.open({settings.key, input.position()});
    const bool races_all_blocks = !is_greedy(settings) && !has_top_k(settings);
    const Status status = row_.open(input, [&]() TOKENRACE_INLINE_LAMBDA {
      if (races_all_blocks) race_.draw_floors();
    });
    call_.token_ids[index] = status == kOk ? draw(input).id : 0;
    call_.status[index] = status;
  }

 private:
  bool has_top_k(const RowSettings& settings) const {
    return settings.top_k > 0 && settings.top_k < call_.vocab_size;
  }

  // Steps 5 to 7 of the contract. With a small top_k, they need a shortlist of the row alone.
  Token draw(const RowInput& input) {
    const RowSettings& settings = input.settings();
    if (is_greedy(settings)) return row_.first();
    if (!has_top_k(settings)) return draw_from(row_, Prefix{}, input);

    const int32_t k = settings.top_k;
    const float bound = top_k_bound(row_, k);
    if (k <= Shortlist::kRoom && shortlist_.fill(row_, bound, row_.max())) {
      return draw_from(shortlist_, top_k_prefix(shortlist_, k, {bound, row_.max()}), input);
    }
    return draw_from(row_, top_k_prefix(row_, k, {bound, row_.max()}), input);
  }

  template <class Tokens>
  Token draw_from(const Tokens& tokens, Prefix top_k, const RowInput& input) {
    const RowSettings& settings = input.settings();
    const Token first = row_.first();
    const Prefix kept =
        shorter(top_k, min_p_prefix(settings.min_p, first.logit, settings.temperature));
    Nucleus nucleus(tokens, Weights(first.logit, settings.temperature), top_k, settings.top_p);
    const auto passes_top_p = [&](Token token) {
      return settings.top_p == 1 || token.id == first.id || nucleus.holds(token);
    };

    if (input.drafted() >= 0) {
      const Token drafted = row_.token(input.drafted());
      if (holds(shorter(kept, candidate_window()), drafted) && passes_top_p(drafted))
        return drafted;
    }

    // The nucleus is a prefix, so all of it comes before a winner that is outside it. Each round
    // races fewer tokens, and the first token needs no test, so the loop ends.
    race_.start(first, settings.temperature);
    Token winner = race_.winner(tokens, kept);
    while (!passes_top_p(winner)) winner = race_.winner(tokens, before(winner));
    return winner;
  }

  Prefix candidate_window() const {
    const int32_t size = call_.candidate_window;
    if (size <= 0 || size >= call_.vocab_size) return {};
    return top_k_prefix(row_, size, {top_k_bound(row_, size), row_.max()});
  }

  const SampleCall& call_;
  Row<Element> row_;
  Shortlist shortlist_;
  Race race_;
};

}  // namespace tokenrace
