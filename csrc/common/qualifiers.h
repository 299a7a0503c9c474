// Lets one function compile for both the CPU and CUDA.
#pragma once

#ifdef __CUDACC__
#define TOKENRACE_SHARED __device__ __forceinline__
#else
#define TOKENRACE_SHARED inline __attribute__((always_inline))
#endif
