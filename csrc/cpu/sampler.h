// The fused CPU sampler. engine/sampling/reference.py states what it must return.
#pragma once

#include "cpu/race.h"
#include "cpu/row.h"
#include "cpu/top_k.h"
#include "cpu/weights.h"

namespace tokenrace {

template <class Element>
class Sampler {
 public:
  explicit Sampler(const SampleCall& call) : call_(call), row_(call), race_(row_) {}

  void sample(int64_t index) {
    const Status status = row_.open(index);
    call_.token_ids[index] = status == kOk ? draw(index).id : 0;
    call_.status[index] = status;
  }

 private:
  // Steps 5 to 7 of the contract.
  Token draw(int64_t index) {
    const RowSettings& settings = call_.settings[index];
    const Token first = row_.first();
    if (settings.temperature == 0 || settings.top_k == 1 || settings.top_p == 0) return first;

    const bool has_top_k = settings.top_k > 0 && settings.top_k < call_.vocab_size;
    const Prefix top_k = has_top_k ? top_k_prefix(row_, settings.top_k) : Prefix{};
    const Prefix min_p = min_p_prefix(settings.min_p, first.logit, settings.temperature);
    race_.start({settings.key, static_cast<uint32_t>(call_.positions[index])},
                settings.temperature);
    Token winner = race_.winner(first, shorter(top_k, min_p));
    if (settings.top_p == 1) return winner;

    // The nucleus is a prefix, so all of it comes before a winner that is outside it. Each round
    // races fewer tokens, and the first token needs no test, so the loop ends.
    Nucleus nucleus(row_, Weights(first.logit, settings.temperature), top_k, settings.top_p);
    while (winner.id != first.id && !nucleus.holds(winner)) {
      winner = race_.winner(first, before(winner));
    }
    return winner;
  }

  const SampleCall& call_;
  Row<Element> row_;
  Race<Element> race_;
};

}  // namespace tokenrace
