// How a thread of the pool waits for work, and when it stands back for other programs.
#pragma once

#include <time.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>

namespace tokenrace {

using Clock = std::chrono::steady_clock;

// Runs of memory, `gap` bytes apart, that a thread will read next. It fetches them while it waits.
struct Prefetch {
  uintptr_t first = 0, end = 0;  // of the first run
  int64_t gap = 0, runs = 0;

  bool next_line() {
    if (first >= end) return false;
    for (int64_t i = 0; i < runs; ++i) {
      __builtin_prefetch(reinterpret_cast<const void*>(first + i * gap), 0, 2);
    }
    first += 64;
    return true;
  }
};

// Where one thread waits for a condition. It spins first, since most waits take microseconds.
class Waiter {
 public:
  // Returns the time that it slept.
  template <class Condition>
  Clock::duration wait(const Condition& holds, Prefetch prefetch, Clock::duration spin) {
    for (int spins = 0; spins < kSpins; spins += !prefetch.next_line()) {
      if (holds()) return {};
#ifdef __x86_64__
      if (prefetch.first >= prefetch.end) __builtin_ia32_pause();
#endif
    }
    for (const auto end = Clock::now() + spin; Clock::now() < end; std::this_thread::yield()) {
      if (holds()) return {};
    }
    const auto start = Clock::now();
    std::unique_lock lock(mutex_);
    while (is_asleep_ = true, !holds()) woken_.wait(lock);
    is_asleep_ = false;
    return Clock::now() - start;
  }

  // Call it after making the condition hold.
  void wake() {
    if (!is_asleep_ || !is_asleep_.exchange(false)) return;
    std::lock_guard{mutex_};  // the waiter is now either before its test, or inside `wait`
    woken_.notify_one();
  }

 private:
  static constexpr int kSpins = 500;

  std::atomic<bool> is_asleep_{false};
  std::mutex mutex_;
  std::condition_variable woken_;
};

// A helper that shares its core is preempted inside tasks, and each time the whole phase waits.
// So one that loses much of its time rests, and for longer each time that this happens in a row.
class Backoff {
 public:
  // How long to rest now. `slept` is what it slept of its own will since the last call.
  Clock::duration update(Clock::duration slept) {
    start_ += slept;
    const auto now = Clock::now();
    if (now - start_ < kWindow) return {};
    const auto used = processor_time();
    const bool is_contended = 4 * (used - used_) < 3 * (now - start_);
    rest_ = is_contended ? std::clamp(2 * rest_, kWindow, kLongestRest) : Clock::duration{};
    start_ = now + rest_;
    used_ = used;
    return rest_;
  }

 private:
  static constexpr Clock::duration kWindow = std::chrono::milliseconds{20};
  static constexpr Clock::duration kLongestRest = 16 * kWindow;

  static Clock::duration processor_time() {
    timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return std::chrono::seconds{time.tv_sec} + std::chrono::nanoseconds{time.tv_nsec};
  }

  Clock::time_point start_ = Clock::now();
  Clock::duration used_ = processor_time(), rest_{};
};

}  // namespace tokenrace
