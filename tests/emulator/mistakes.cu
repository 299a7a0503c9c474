// A kernel with a choice of mistakes, for the emulator's own tests.
#include <cuda_runtime.h>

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
  const cudaLaunchConfig_t config{dim3(2), dim3(64), mistake == 4 ? 50000u : 100u, nullptr};
  const cudaError_t error = cudaLaunchKernelEx(&config, kernel, mistake);
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}
