// A mixture of experts. Each chosen expert runs once, on the tokens that chose it, and the others
// are not read. They run in the order of their numbers, which fixes the order of a token's sum.
#pragma once

#include "model/cpu/linear.h"

namespace tokenrace::model {

class Experts {
 public:
  static int64_t scratch_bytes(const Step& step, const Pass& pass) {
    return Experts(step, pass, nullptr).bytes_;
  }

  Experts(const Step& step, const Pass& pass, void* scratch)
      : step_(step),
        pass_(pass),
        scratch_(reinterpret_cast<uintptr_t>(scratch)),
        rows_(pass.rows(step)),
        count_(step.gates.width),
        inner_(step.matrices[0].outputs),
        choices_(take<Choice>(rows_ * step.size)),
        starts_(take<int64_t>(count_ + 2)),
        tokens_(take<int64_t>(rows_ * step.size)),
        shares_(take<float>(rows_ * step.size)),
        hidden_(take<float>(rows_ * inner_)),
        inputs_(take<char>(std::max(linear_scratch_bytes(step.matrices[0], rows_),
                                    linear_scratch_bytes(step.matrices[1], rows_)))) {}

  // `next` is the matrix of the following linear step, or null.
  void run(ThreadPool& pool, const Matrix* next) const {
    pool.run(rows_, [&](int64_t row, int) { route(row); });
    group();
    for (int64_t expert = chosen_from(0), later; expert < count_; expert = later) {
      later = chosen_from(expert + 1);
      const int64_t first = starts_[expert], rows = starts_[expert + 1] - first;
      const Matrix* matrices = step_.matrices + 2 * expert;
      const Rows hidden{hidden_, inner_};
      LinearCall up{matrices, rows, rows_of(pass_, step_.in, tokens_ + first), hidden};
      up.activation = step_.activation;
      linear(up, pass_, inputs_, pool, matrices + 1);
      LinearCall down{matrices + 1, rows, hidden, rows_of(pass_, step_.out, tokens_ + first)};
      down.adds = true, down.row_scales = shares_ + first;
      linear(down, pass_, inputs_, pool, later < count_ ? step_.matrices + 2 * later : next);
    }
  }

 private:
  struct Choice {
    int64_t expert;
    float share;
  };

  template <class Item>
  Item* take(int64_t count) {
    const uintptr_t start = scratch_ + bytes_;
    bytes_ += divide_up(count * sizeof(Item), kLineBytes) * kLineBytes;
    return reinterpret_cast<Item*>(start);
  }

  // An insertion sort of the best. Whatever the scores are, it chooses `size` different experts.
  void route(int64_t row) const {
    const float* scores = pass_.at(step_.gates, row);
    Choice* const best = choices_ + row * step_.size;
    float total = 0;
    for (int64_t expert = 0; expert < count_; ++expert) {
      int64_t place = std::min(expert, step_.size);
      for (; place > 0 && scores[expert] > best[place - 1].share; --place) {
        if (place < step_.size) best[place] = best[place - 1];
      }
      if (place < step_.size) best[place] = {expert, scores[expert]};
      total += scores[expert] * 0;  // keeps a NaN, which no comparison shows
    }
    const float top = best[0].share;
    for (int64_t i = 0; i < (step_.renormalizes ? step_.size : count_); ++i) {
      total += std::exp((step_.renormalizes ? best[i].share : scores[i]) - top);
    }
    for (Choice* choice = best; choice < best + step_.size; ++choice) {
      choice->share = std::exp(choice->share - top) / total;
      if (step_.factors) choice->share *= step_.factors[choice->expert];
    }
    if (!step_.adds) std::fill_n(pass_.at(step_.out, row), step_.out.width, 0);
  }

  // A counting sort, after which an expert's tokens lie from its start to the next one's.
  void group() const {
    const int64_t choices = rows_ * step_.size;
    std::fill_n(starts_, count_ + 2, 0);
    for (int64_t i = 0; i < choices; ++i) ++starts_[choices_[i].expert + 2];
    for (int64_t expert = 0; expert < count_; ++expert) starts_[expert + 2] += starts_[expert + 1];
    for (int64_t i = 0; i < choices; ++i) {
      const int64_t place = starts_[choices_[i].expert + 1]++;
      tokens_[place] = i / step_.size, shares_[place] = choices_[i].share;
    }
  }

  int64_t chosen_from(int64_t expert) const {
    while (expert < count_ && starts_[expert + 1] == starts_[expert]) ++expert;
    return expert;
  }

  const Step& step_;
  const Pass& pass_;
  const uintptr_t scratch_;
  int64_t bytes_ = 0;
  const int64_t rows_, count_, inner_;
  Choice* const choices_;
  int64_t *const starts_, *const tokens_;
  float *const shares_, *const hidden_;
  char* const inputs_;
};

}  // namespace tokenrace::model
