// The threads of the sampler and the model kernels.
//
// The caller runs a phase, and helpers join it if they can. It ends when its tasks are done, not
// when every thread has arrived, so a helper that the system has not scheduled holds up nobody.
#pragma once

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>

#include "common/float_mode.h"
#include "common/waiting.h"

namespace tokenrace {

struct Range {
  int64_t first, end;
};

inline Range share_of(int64_t items, int thread, int threads) {
  return {items * thread / threads, items * (thread + 1) / threads};
}

class ThreadPool {
 public:
  // The calling thread's own pool, with as many of these threads as `start` has given it.
  static ThreadPool& with_threads(int threads) {
    thread_local Owner owner;
    if (owner.process != getpid()) {  // a fork's child has none of the helpers
      owner.pool = new ThreadPool;
      owner.process = getpid();
    }
    owner.pool->threads_ = std::min(threads, owner.pool->started_);
    return *owner.pool;
  }

  // Returns how many threads it has, since the system may refuse some. `cpus` is a mask of the
  // processors on which new helpers run; with no bytes, they are the caller's.
  int start(int threads, const void* cpus, size_t bytes) {
    while (started_ < std::min(threads, kMostThreads) && start_helper(cpus, bytes)) ++started_;
    return started_;
  }

  int threads() const { return threads_; }

  // Calls visit(item, thread) for each item. A thread goes through its own share of them, and then
  // takes what is left of the others'. `upcoming` says what it may fetch as it waits afterwards.
  template <class Visit, class Upcoming>
  void run(int64_t items, const Visit& visit, const Upcoming& upcoming) {
    if (threads_ == 1 || items == 1) {
      for (int64_t item = 0; item < items; ++item) visit(item, 0);
      return;
    }
    const PhaseOf<Visit, Upcoming> phase(items, threads_, visit, upcoming);
    phase_ = &phase;
    left_.store(items, std::memory_order_relaxed);
    for (int thread = threads_ - 1; thread >= 0; --thread) {
      const Range own = share_of(items, thread, threads_);
      slots_[thread].tasks = static_cast<uint64_t>(own.end - own.first) << 32;
      if (thread && own.end > own.first) slots_[thread].waiter.wake();
    }
    const Prefetch prefetch = work(0, claim(0, false));
    slots_[0].waiter.wait([&] { return left_ == 0; }, prefetch, kCallerSpin);
  }

  template <class Visit>
  void run(int64_t items, const Visit& visit) {
    run(items, visit, [](int, int) { return Prefetch{}; });
  }

 private:
  // A caller that sleeps frees its core for a helper that was preempted inside a task.
  static constexpr std::chrono::microseconds kCallerSpin{200};
  // Longer than the Python between two passes.
  static constexpr std::chrono::microseconds kHelperSpin{3000};
  static constexpr int kMostThreads = 1024;
  static constexpr size_t kStackBytes = 1 << 20;

  struct Phase {
    int64_t items;
    int threads;
    virtual void visit(int64_t item, int thread) const = 0;
    virtual Prefetch upcoming(int thread) const = 0;
  };

  template <class Visit, class Upcoming>
  struct PhaseOf final : Phase {
    PhaseOf(int64_t items, int threads, const Visit& visit, const Upcoming& upcoming)
        : visit_(visit), upcoming_(upcoming) {
      this->items = items;
      this->threads = threads;
    }
    void visit(int64_t item, int thread) const override { visit_(item, thread); }
    Prefetch upcoming(int thread) const override { return upcoming_(thread, this->threads); }
    const Visit visit_;
    const Upcoming upcoming_;
  };

  struct alignas(128) Slot {         // processors fetch lines in pairs
    std::atomic<uint64_t> tasks{0};  // not yet claimed: the end in the high half, the first below
    Waiter waiter;
    pthread_t helper;
    ThreadPool* pool;
  };

  struct Owner {
    ThreadPool* pool = nullptr;
    pid_t process = 0;
    ~Owner() {
      if (process == getpid()) delete pool;
    }
  };

  ~ThreadPool() {
    is_closing_ = true;
    for (int thread = 1; thread < started_; ++thread) {
      slots_[thread].waiter.wake();
      pthread_join(slots_[thread].helper, nullptr);
    }
  }

  bool start_helper([[maybe_unused]] const void* cpus, [[maybe_unused]] size_t bytes) {
    Slot& slot = slots_[started_];
    slot.pool = this;
    const auto main = [](void* own) -> void* {
      Slot* slot = static_cast<Slot*>(own);
      slot->pool->help(slot - slot->pool->slots_);
      return nullptr;
    };
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, kStackBytes);
#ifdef __linux__
    if (bytes) pthread_attr_setaffinity_np(&attributes, bytes, static_cast<const cpu_set_t*>(cpus));
#endif
    const bool has_started = pthread_create(&slot.helper, &attributes, main, &slot) == 0;
    pthread_attr_destroy(&attributes);
    return has_started;
  }

  void help(int thread) {
    const DefaultFloatMode mode;
    Slot& slot = slots_[thread];
    const auto is_wanted = [&] { return has_any(slot.tasks) || is_closing_; };
    Backoff backoff;
    for (Prefetch prefetch; !is_closing_;) {
      const Clock::duration slept = slot.waiter.wait(is_wanted, prefetch, kHelperSpin);
      const int64_t task = claim(thread, false);
      prefetch = task < 0 ? Prefetch{} : work(thread, task);
      std::this_thread::sleep_for(backoff.update(slept));
    }
  }

  // Does `task` of its own, and all else that it can claim. A phase cannot end while a thread has
  // a task that it has not reported, so only then may a helper look at the phase.
  Prefetch work(int thread, int64_t task) {
    const Phase& phase = *phase_;
    int64_t done = 0;
    for (int turn = 0; turn < phase.threads; ++turn) {
      const int owner = (thread + turn) % phase.threads;
      const int64_t first = share_of(phase.items, owner, phase.threads).first;
      // Memory is read fastest in order, so the share of an absent owner is taken from its start.
      const bool from_end = turn && static_cast<uint32_t>(slots_[owner].tasks) > 0;
      if (turn) task = claim(owner, from_end);
      for (; task >= 0; task = claim(owner, from_end), ++done) {
        phase.visit(first + task, thread);
      }
    }
    const Prefetch prefetch = phase.upcoming(thread);
    if ((left_ -= done) == 0 && thread) slots_[0].waiter.wake();
    return prefetch;
  }

  static bool has_any(uint64_t tasks) { return static_cast<uint32_t>(tasks) < tasks >> 32; }

  // One of an owner's tasks, or -1.
  int64_t claim(int owner, bool from_end) {
    std::atomic<uint64_t>& tasks = slots_[owner].tasks;
    for (uint64_t seen = tasks; has_any(seen);) {
      if (tasks.compare_exchange_weak(seen, from_end ? seen - (uint64_t{1} << 32) : seen + 1)) {
        return from_end ? (seen >> 32) - 1 : static_cast<uint32_t>(seen);
      }
    }
    return -1;
  }

  Slot slots_[kMostThreads];
  alignas(128) std::atomic<int64_t> left_{0};  // tasks of this phase that are not reported done
  const Phase* phase_ = nullptr;
  alignas(128) std::atomic<bool> is_closing_{false};
  int started_ = 1, threads_ = 1;  // the caller counts
};

}  // namespace tokenrace
