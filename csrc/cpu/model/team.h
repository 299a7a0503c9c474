// The threads of one pass. Each runs every step, on its own share of the work.
#pragma once

#include <atomic>
#include <cstdint>
#include <thread>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "cpu/float_mode.h"

namespace tokenrace::model {

struct Range {
  int64_t first, end;
};

class Worker {
 public:
  Worker(int number, int count, std::atomic<int64_t>& arrivals)
      : number(number), count(count), arrivals_(arrivals) {}

  const int number, count;

  Range share(int64_t items) const {
    return {items * number / count, items * (number + 1) / count};
  }

  // For work on one row at a time. A row stays with its thread, so two such phases need no wait.
  template <class Visit>
  void for_own_rows(int64_t rows, const Visit& visit) {
    if (rows != own_rows_) wait_for_all();
    own_rows_ = rows;
    const Range own = share(rows);
    for (int64_t row = own.first; row < own.end; ++row) visit(row);
  }

  // Starts a phase that may read anything written so far. OpenMP's barrier makes a system call,
  // and a pass waits hundreds of times.
  void wait_for_all() {
    own_rows_ = -1;
    expected_ += count;
    ++arrivals_;
    for (int spins = 0; arrivals_.load(std::memory_order_acquire) < expected_;) {
      if (spins < kSpinsBeforeYielding) {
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

  std::atomic<int64_t>& arrivals_;
  int64_t expected_ = 0, own_rows_ = -1;
};

template <class Work>
void run_team([[maybe_unused]] int threads, const Work& work) {
  alignas(64) std::atomic<int64_t> arrivals{0};
#ifdef _OPENMP
#pragma omp parallel num_threads(threads)
#endif
  {
    const DefaultFloatMode mode;
#ifdef _OPENMP
    Worker worker(omp_get_thread_num(), omp_get_num_threads(), arrivals);
#else
    Worker worker(0, 1, arrivals);
#endif
    work(worker);
  }
}

}  // namespace tokenrace::model
