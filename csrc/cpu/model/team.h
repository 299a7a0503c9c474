// The threads of one pass. Each runs every step, on a share of the work.
#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "cpu/float_mode.h"
#include "cpu/model/lanes.h"

namespace tokenrace::model {

struct Range {
  int64_t first, end;
};

struct alignas(2 * kLineBytes) Counter {  // processors fetch lines in pairs
  std::atomic<int64_t> value{0};
};

// Some runs of memory, `gap` bytes apart.
struct Streams {
  uintptr_t first = 0, end = 0;  // of the first run
  int64_t gap = 0, count = 0;
};

class Worker {
 public:
  // `counters` has one for the team, and then one for each thread.
  Worker(int number, int count, Counter* counters)
      : number(number), count(count), arrivals_(counters->value), claims_(counters + 1) {}

  const int number, count;
  Streams upcoming;  // what it reads next, and fetches whenever it has to wait

  Range share(int64_t items) const { return share_of(number, items); }

  // For work on one row at a time. A row stays with its thread, so two such phases need no wait.
  template <class Visit>
  void for_own_rows(int64_t rows, const Visit& visit) {
    if (rows != own_rows_) wait_for_all();
    own_rows_ = rows;
    const Range own = share(rows);
    for (int64_t row = own.first; row < own.end; ++row) visit(row);
  }

  // A phase in which some thread calls visit(round, item) for each pair. A thread goes through its
  // own share in order, round by round, and then takes what is left of the others' from the end.
  // It must follow a phase of `for_own_rows`, which no thread starts while another is in here.
  template <class Visit>
  void share_out(int64_t rounds, int64_t items, const Visit& visit) {
    claims_[number].value.store(0, std::memory_order_relaxed);
    wait_for_all();
    for (int turn = 0; turn < count; ++turn) {
      const int owner = (number + turn) % count;
      const Range range = share_of(owner, items);
      const int64_t size = range.end - range.first;
      for (int64_t task; (task = claim(owner, rounds * size)) >= 0;) {
        visit(task / size, range.first + task % size);
      }
    }
  }

  // Starts a phase that may read anything written so far. OpenMP's barrier makes a system call,
  // and a pass waits hundreds of times.
  void wait_for_all() {
    own_rows_ = -1;
    expected_ += count;
    ++arrivals_;
    for (int spins = 0; arrivals_.load(std::memory_order_acquire) < expected_;) {
      if (upcoming.first < upcoming.end) {
        for (int64_t i = 0; i < upcoming.count; ++i) prefetch(upcoming.first + i * upcoming.gap);
        upcoming.first += kLineBytes;
      } else if (spins < kSpinsBeforeYielding) {
        ++spins;
#ifdef __x86_64__
        __builtin_ia32_pause();
#endif
      } else {
        std::this_thread::yield();
      }
    }
  }

 private:
  static constexpr int kSpinsBeforeYielding = 500;
  static constexpr int64_t kFromEnd = int64_t{1} << 32;

  Range share_of(int owner, int64_t items) const {
    return {items * owner / count, items * (owner + 1) / count};
  }

  // One of an owner's tasks, or -1. A counter's halves count the claims from either end.
  int64_t claim(int owner, int64_t tasks) const {
    std::atomic<int64_t>& claims = claims_[owner].value;
    const auto is_spent = [&](int64_t x) { return x % kFromEnd + x / kFromEnd >= tasks; };
    if (is_spent(claims.load(std::memory_order_relaxed))) return -1;
    const int64_t before = claims.fetch_add(owner == number ? 1 : kFromEnd);
    if (is_spent(before)) return -1;
    return owner == number ? before % kFromEnd : tasks - 1 - before / kFromEnd;
  }

  std::atomic<int64_t>& arrivals_;
  Counter* const claims_;
  int64_t expected_ = 0, own_rows_ = -1;
};

template <class Work>
void run_team(int threads, const Work& work) {
  std::vector<Counter> counters(1 + threads);
#ifdef _OPENMP
#pragma omp parallel num_threads(threads)
#endif
  {
    const DefaultFloatMode mode;
#ifdef _OPENMP
    Worker worker(omp_get_thread_num(), omp_get_num_threads(), counters.data());
#else
    Worker worker(0, 1, counters.data());
#endif
    work(worker);
  }
}

}  // namespace tokenrace::model
