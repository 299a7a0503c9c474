// Runs phases on a pool whose helpers the system does not schedule until they are let go.
#include <pthread.h>

#include <atomic>
#include <thread>
#include <vector>

namespace {

std::atomic<bool> is_held{true};

struct Start {
  void* (*main)(void*);
  void* argument;
};

int create_held(pthread_t* thread, pthread_attr_t* attributes, void* (*main)(void*),
                void* argument) {
  const auto held = [](void* given) {
    const Start start = *static_cast<Start*>(given);
    delete static_cast<Start*>(given);
    while (is_held) std::this_thread::sleep_for(std::chrono::milliseconds{1});
    return start.main(start.argument);
  };
  return pthread_create(thread, attributes, held, new Start{main, argument});
}

}  // namespace

#define pthread_create create_held
#include "common/thread_pool.h"
#include "common/visibility.h"

// Returns how many tasks helpers did, or -1 if any task was not done exactly once.
TOKENRACE_EXPORT int64_t run_phases(int32_t threads, int32_t phases, bool holds_helpers) {
  is_held = holds_helpers;
  tokenrace::ThreadPool::with_threads(1).start(threads, nullptr, 0);
  tokenrace::ThreadPool& pool = tokenrace::ThreadPool::with_threads(threads);
  std::atomic<int64_t> helped{0};
  for (int phase = 0; phase < phases; ++phase) {
    std::vector<int> visits(phase % 23 * (1 + phase % 3));
    const auto visit = [&](int64_t item, int thread) {
      ++visits[item];
      helped += thread > 0;
      if (phase % 64 == 2) std::this_thread::yield();
    };
    pool.run(visits.size(), visit);
    for (const int count : visits) {
      if (count != 1) return -1;
    }
  }
  return helped;
}
