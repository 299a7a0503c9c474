// A kernel with a choice of mistakes, for the emulator's own tests.
#include "builtins.h"

extern __shared__ uint4 dynamic_shared_memory[];

__global__ void kernel(int mistake) {
  auto* bytes = reinterpret_cast<unsigned char*>(dynamic_shared_memory);
  if (mistake == 0 && threadIdx.x < 32) return;
  if (mistake == 1 && threadIdx.x == 5) return;
  if (mistake == 2) __shfl_sync(0xFFFF, 0, 0);
  if (mistake == 3) __ldg(reinterpret_cast<const uint4*>(bytes + 4));
  if (mistake == 5) bytes[100] = 0;
  bytes[99] = 0;
  __syncthreads();
}

extern "C" __attribute__((visibility("default"))) const char* launch_with(int mistake) {
  return emulator::launch({2, 1}, 64, mistake == 4 ? 200000 : 100, [&] { kernel(mistake); });
}
