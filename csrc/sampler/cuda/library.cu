// The launcher, and the C interface that engine/native.py loads.
#include <algorithm>

#include "sampler/cuda/kernel.cuh"
#include "sampler/exports.h"

namespace tokenrace {
namespace {

constexpr int32_t kMostVocabSize = 327680;
constexpr int kSharedBytesUnasked = 48 * 1024;
static_assert(Shared::bytes(kMostVocabSize) <= 99 * 1024, "sm_86 and sm_89 give a block no more");

// A thread for each 32 logits. Only the vocabulary decides, so the batch cannot change a draw.
int threads_for(int32_t vocab_size) {
  return std::clamp((vocab_size / 32 / kWarpSize + 1) * kWarpSize, 2 * kWarpSize, kMostThreads);
}

template <Dtype kDtype>
cudaError_t launch(const SampleCall& call, cudaStream_t stream) {
  const int shared_bytes = Shared::bytes(call.vocab_size);
  if (shared_bytes > kSharedBytesUnasked) {
    // Always the most, so that a call on another thread cannot lower it under this one.
    const cudaError_t error =
        cudaFuncSetAttribute(sample_rows<kDtype>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             Shared::bytes(kMostVocabSize));
    if (error != cudaSuccess) return error;
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(call.rows));
  config.blockDim = dim3(threads_for(call.vocab_size));
  config.dynamicSmemBytes = shared_bytes;
  config.stream = stream;
  return cudaLaunchKernelEx(&config, sample_rows<kDtype>, call);
}

cudaError_t launch(const SampleCall& call, int device, cudaStream_t stream) {
  if (call.rows == 0) return cudaSuccess;
  if (call.rows > INT32_MAX || call.vocab_size > kMostVocabSize) return cudaErrorInvalidValue;
  // This library has its own copy of the runtime, which has not heard of torch's device.
  if (const cudaError_t error = cudaSetDevice(device); error != cudaSuccess) return error;
  if (call.dtype == kFloat16) return launch<kFloat16>(call, stream);
  if (call.dtype == kBfloat16) return launch<kBfloat16>(call, stream);
  return launch<kFloat32>(call, stream);
}

}  // namespace
}  // namespace tokenrace

// Queues the kernel without waiting for it. Returns null, or why it could not be queued.
TOKENRACE_EXPORT const char* tokenrace_launch(const tokenrace::SampleCall* call, int32_t device,
                                              void* stream) {
  const cudaError_t error = tokenrace::launch(*call, device, static_cast<cudaStream_t>(stream));
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

TOKENRACE_EXPORT int32_t tokenrace_most_vocab_size() { return tokenrace::kMostVocabSize; }
