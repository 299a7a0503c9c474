// Paged attention, in float32. A query attends to each segment of its text by itself, and those
// results are merged in order. So its bits are the same if threads share out the segments.
#pragma once

#include "model/cpu/attention_tile.h"
#include "model/cpu/formats.h"

namespace tokenrace::model {

class Attention {
 public:
  static int64_t own_floats(const Step& step) { return kTileQueries * partial_floats(step); }

  static int64_t shared_bytes(const Step& step, const Pass& pass, int threads) {
    const int64_t floats = split_segments(step, pass, threads) * floats_of_segment(step, pass);
    return most_tasks(step, pass) * sizeof(Task) + floats * sizeof(float);
  }

  Attention(const Step& step, const Pass& pass, float* own, int64_t own_floats, void* shared)
      : step_(step),
        pass_(pass),
        group_(heads(step) / step.kv_heads),
        value_size_(step.out.width / heads(step)),
        own_(own),
        own_floats_(own_floats),
        tasks_(static_cast<Task*>(shared)),
        partials_(reinterpret_cast<float*>(tasks_ + most_tasks(step, pass))) {}

  void run(ThreadPool& pool) const {
    if (step_.keys.width) pool.run(pass_.tokens, [&](int64_t row, int) { keep(row); });
    const int64_t tasks = list_tasks(), segments = split_segments(step_, pass_, pool.threads());
    if (segments) {
      pool.run(tasks * segments,
               [&](int64_t item, int) { attend_ahead(tasks_[item / segments], item % segments); });
    }
    pool.run(tasks, [&](int64_t task, int thread) {
      finish(tasks_[task], segments ? nullptr : own_ + thread * own_floats_);
    });
  }

 private:
  // They take turns on a segment while it is in the cache.
  static constexpr int kTaskQueries = 8 * kTileQueries;

  // Queries that share a head of keys. They are numbered by token, and then within their group.
  struct Task {
    int64_t chunk, head, first, count;
  };

  static int64_t heads(const Step& step) { return step.in.width / step.size; }
  static int64_t partial_floats(const Step& step) {
    return Partials::floats_each(step.out.width / heads(step));
  }
  static int64_t floats_of_segment(const Step& step, const Pass& pass) {
    return pass.tokens * heads(step) * partial_floats(step);
  }
  static int64_t most_tasks(const Step& step, const Pass& pass) {
    return pass.tokens * heads(step) / kTaskQueries + step.kv_heads * pass.chunks;
  }

  // How many segments to share out, or 0 if the tasks alone keep the threads busy.
  static int64_t split_segments(const Step& step, const Pass& pass, int threads) {
    constexpr int64_t kTasksEach = 8, kMostFloats = 8 << 20;
    if (threads == 1 || !pass.tokens || most_tasks(step, pass) >= kTasksEach * threads) return 0;
    const int64_t last = *std::max_element(pass.positions, pass.positions + pass.tokens);
    const int64_t segments = last / kSegment + 1;
    return segments > 1 && segments * floats_of_segment(step, pass) <= kMostFloats ? segments : 0;
  }

  int64_t list_tasks() const {
    int64_t count = 0;
    for (int64_t chunk = 0; chunk < pass_.chunks; ++chunk) {
      const int64_t start = pass_.query_starts[chunk] * group_;
      const int64_t end = pass_.query_starts[chunk + 1] * group_;
      for (int64_t head = 0; head < step_.kv_heads; ++head) {
        for (int64_t first = start; first < end; first += kTaskQueries) {
          tasks_[count++] = {chunk, head, first, std::min<int64_t>(kTaskQueries, end - first)};
        }
      }
    }
    return count;
  }

  void keep(int64_t row) const {
    with_element(pass_.cache_format, [&](auto x) {
      const KvBlocks<decltype(x)> cache(step_, pass_);
      for (int64_t head = 0; head < step_.kv_heads; ++head) cache.keep(row, head);
    });
  }

  int64_t row_of(const Task& task, int i) const { return (task.first + i) / group_; }
  int64_t head_of(const Task& task, int i) const {
    return task.head * group_ + (task.first + i) % group_;
  }

  void list_queries(const Task& task, Query* queries) const {
    for (int i = 0; i < task.count; ++i) {
      const int64_t end = pass_.positions[row_of(task, i)] + 1;
      queries[i] = {pass_.at(step_.in, row_of(task, i)) + head_of(task, i) * step_.size,
                    {step_.window ? std::max<int64_t>(0, end - step_.window) : 0, end}};
    }
  }

  // Where split work leaves the results of a task's queries, from `first` on.
  Partials kept(const Task& task, int first, int64_t segment) const {
    const int64_t before = (segment * step_.kv_heads + task.head) * pass_.tokens * group_;
    const int64_t each = Partials::floats_each(value_size_);
    return {partials_ + (before + task.first + first) * each, each};
  }

  // The tile of a task's queries from `first` on.
  void attend(const Task& task, const Query* queries, int first, int64_t segment,
              Partials results) const {
    const int64_t count = std::min<int64_t>(kTileQueries, task.count - first);
    const Query* const own = queries + first;
    if (own[0].within(segment).first >= own[count - 1].within(segment).end) return;
    with_element(pass_.cache_format, [&](auto x) {
      using Element = decltype(x);
      const KvBlocks<Element> cache(step_, pass_);
      const Tile<Element> tile{cache,  cache.table_of(task.chunk), task.head, own, segment, !first,
                               results};
      with_constant<kTileQueries>(count, [&](auto n) { TileAttention<Element, n()>(tile).run(); });
    });
  }

  void attend_ahead(const Task& task, int64_t segment) const {
    Query queries[kTaskQueries];
    list_queries(task, queries);
    for (int first = 0; first < task.count; first += kTileQueries) {
      attend(task, queries, first, segment, kept(task, first, segment));
    }
  }

  // Merges a task's segments. With `room` for a tile's results, it attends to them as it goes.
  void finish(const Task& task, float* room) const {
    Query queries[kTaskQueries] = {};
    Softmax merged[kTaskQueries];
    float* outs[kTaskQueries];
    list_queries(task, queries);
    for (int i = 0; i < task.count; ++i) {
      outs[i] = pass_.at(step_.out, row_of(task, i)) + head_of(task, i) * value_size_;
      std::fill_n(outs[i], value_size_, 0);
      merged[i] = step_.shifts ? Softmax{step_.shifts[head_of(task, i)], 1} : Softmax{-INFINITY, 0};
    }
    const int64_t end = divide_up(queries[task.count - 1].seen.end, kSegment);
    for (int64_t segment = queries[0].seen.first / kSegment; segment < end; ++segment) {
      for (int first = 0; first < task.count; first += kTileQueries) {
        const Partials results =
            room ? Partials{room, Partials::floats_each(value_size_)} : kept(task, first, segment);
        if (room) attend(task, queries, first, segment, results);
        for (int i = first; i < std::min<int64_t>(first + kTileQueries, task.count); ++i) {
          if (const Range seen = queries[i].within(segment); seen.first >= seen.end) continue;
          merge(merged[i], outs[i], results.softmax(i - first), results.sums(i - first));
        }
      }
    }
    for (int i = 0; i < task.count; ++i) {
      for (int64_t k = 0; k < value_size_; ++k) outs[i][k] /= merged[i].total;
    }
  }

  void merge(Softmax& whole, float* out, Softmax part, const float* sums) const {
    const float top = std::max(whole.top, part.top);
    const Floats factors = exp2_nonpositive((Floats{whole.top, part.top} - top) * kLog2E);
    whole = {top, whole.total * factors[0] + part.total * factors[1]};
    for (int64_t k = 0; k < value_size_; ++k) out[k] = out[k] * factors[0] + sums[k] * factors[1];
  }

  const Step& step_;
  const Pass& pass_;
  const int64_t group_, value_size_;
  float* const own_;
  const int64_t own_floats_;
  Task* const tasks_;
  float* const partials_;
};

}  // namespace tokenrace::model
