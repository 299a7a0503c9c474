// Runs a kernel one thread block at a time, with a fiber for each thread. A thread runs until it
// must wait, and a warp as far ahead as the barriers allow, so a missing barrier changes results.
#include <algorithm>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "builtins.h"
#include "fiber.h"

// CUDA's own are global too.
dim3 threadIdx, blockIdx, blockDim, gridDim;
uint4 (*emulated_shared_memory)[];

namespace emulator {
namespace {

enum Order { kForward, kReverse, kRandom };
enum Wait { kNothing, kWarp, kBarrier, kEnd, kFailed };

struct Thread {
  Wait wait;
  Site site;
  Fiber fiber;

  bool waits_with(const Thread& other) const {
    return wait == other.wait && site.line == other.site.line;
  }
};

struct Warp {
  uint64_t brought[2][32];  // one exchange is still being read while the next is written
  int turn;
};

struct Machine {
  Order order = kForward;
  std::mt19937 random;
  std::string skipped_barrier, fault;
  const std::function<void()>* kernel;
  Thread threads[1024];
  Warp warps[32];
} machine;

std::string name(Site site) { return site.file + (":" + std::to_string(site.line)); }

void wait(Wait what, Site site) {
  Thread& thread = machine.threads[threadIdx.x];
  thread.wait = what, thread.site = site;
  thread.fiber.suspend();
}

void thread_main() {
  for (;;) {
    (*machine.kernel)();
    wait(kEnd, {"the end", 0});
  }
}

// Takes each lane to its next wait, which must be the same for all.
bool step(int warp) {
  int lanes[32];
  std::iota(lanes, lanes + 32, 32 * warp);
  if (machine.order == kReverse) std::reverse(lanes, lanes + 32);
  if (machine.order == kRandom) std::shuffle(lanes, lanes + 32, machine.random);
  machine.warps[warp].turn ^= 1;
  const Thread& first = machine.threads[lanes[0]];
  for (int lane : lanes) {
    Thread& thread = machine.threads[threadIdx.x = lane];
    thread.fiber.resume();
    if (thread.wait == kFailed) return false;
    if (!thread.waits_with(first)) {
      machine.fault = "a warp waits at both " + name(first.site) + " and " + name(thread.site);
      return false;
    }
  }
  return true;
}

// Takes every warp to the next barrier, or to the end.
bool run_to_barrier() {
  std::vector<int> running(blockDim.x / 32);
  std::iota(running.rbegin(), running.rend(), 0);
  if (machine.order == kReverse) std::reverse(running.begin(), running.end());
  while (!running.empty()) {
    if (machine.order == kRandom) {
      std::swap(running.back(), running[machine.random() % running.size()]);
    }
    if (!step(running.back())) return false;
    if (machine.threads[32 * running.back()].wait != kWarp) running.pop_back();
  }
  for (unsigned i = 32; i < blockDim.x; i += 32) {
    if (machine.threads[i].waits_with(machine.threads[0])) continue;
    machine.fault = "a barrier cannot complete: threads wait at both " +
                    name(machine.threads[0].site) + " and " + name(machine.threads[i].site);
    return false;
  }
  return true;
}

// Shared memory is a heap buffer of the exact size, so that ASan guards it, and starts as NaNs or
// as huge numbers.
bool run_block(size_t shared_bytes) {
  std::vector<unsigned char> shared(shared_bytes, machine.order == kForward ? 0x7F : 0xFF);
  emulated_shared_memory = reinterpret_cast<uint4(*)[]>(shared.data());
  do {
    if (!run_to_barrier()) return false;
  } while (machine.threads[0].wait != kEnd);
  return true;
}

}  // namespace

void barrier(Site site) {
  if (machine.skipped_barrier.empty() || machine.skipped_barrier != name(site)) {
    wait(kBarrier, site);
  }
}

const uint64_t* exchange(unsigned mask, uint64_t value, Site site) {
  if (mask != 0xFFFFFFFF) fail("a shuffle or ballot leaves out a lane");
  Warp& warp = machine.warps[threadIdx.x / 32];
  uint64_t* brought = warp.brought[warp.turn];
  brought[lane()] = value;
  wait(kWarp, site);
  return brought;
}

void fail(const char* cause) {
  machine.fault = cause;
  wait(kFailed, {});
}

const char* launch(dim3 grid, unsigned threads, size_t shared_bytes,
                   const std::function<void()>& thread) {
  if (grid.x * grid.y == 0 || threads == 0 || threads > 1024 || threads % 32 != 0 ||
      shared_bytes > EMULATOR_SHARED_BYTES) {
    return "invalid argument";
  }
  gridDim = grid, blockDim = {threads, 1};
  machine.kernel = &thread;
  for (unsigned i = 0; i < threads; ++i) machine.threads[i].fiber.restart(thread_main);
  std::vector<unsigned> blocks(grid.x * grid.y);
  std::iota(blocks.begin(), blocks.end(), 0);
  if (machine.order == kReverse) std::reverse(blocks.begin(), blocks.end());
  if (machine.order == kRandom) std::shuffle(blocks.begin(), blocks.end(), machine.random);
  for (unsigned block : blocks) {
    blockIdx = {block % grid.x, block / grid.x};
    if (!run_block(shared_bytes)) return machine.fault.c_str();
  }
  return nullptr;
}

}  // namespace emulator

// skipped_barrier is empty, or the "file:line" of a barrier to run as if it had been deleted.
extern "C" __attribute__((visibility("default"))) void emulator_configure(
    int order, const char* skipped_barrier) {
  emulator::machine.order = static_cast<emulator::Order>(order);
  emulator::machine.random.seed(0);
  emulator::machine.skipped_barrier = skipped_barrier;
}
