// A stack of its own for each emulated thread. ucontext only starts a fiber: its switch makes a
// system call, where GCC's builtin jumps take nanoseconds.
#pragma once

#include <ucontext.h>

#include <cstddef>
#include <memory>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace emulator {

class Fiber {
 public:
  // The next resume starts `entry`, which must never return.
  void restart(void (*entry)()) {
#ifdef __SANITIZE_ADDRESS__
    __asan_unpoison_memory_region(stack_.get(), kStackBytes);  // of the frames that were abandoned
#endif
    getcontext(&start_);
    start_.uc_stack.ss_sp = stack_.get();
    start_.uc_stack.ss_size = kStackBytes;
    makecontext(&start_, entry, 0);
    has_started_ = false;
  }

  // Runs the fiber until it suspends itself.
  __attribute__((noinline, no_sanitize_address)) void resume() {
    if (__builtin_setjmp(scheduler_) != 0) return;
    if (has_started_) jump(own_);
    has_started_ = true;
    setcontext(&start_);
  }

  __attribute__((noinline, no_sanitize_address)) void suspend() {
    if (__builtin_setjmp(own_) == 0) jump(scheduler_);
  }

 private:
  static constexpr size_t kStackBytes = 128 * 1024 + 576;  // uneven, to spread over the cache

  [[noreturn]] __attribute__((noinline, no_sanitize_address)) static void jump(void** to) {
    __builtin_longjmp(to, 1);
  }

  void* own_[5];
  void* scheduler_[5];
  bool has_started_ = false;
  std::unique_ptr<char[]> stack_{new char[kStackBytes]};
  ucontext_t start_;
};

}  // namespace emulator
