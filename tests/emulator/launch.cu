// The sampler, and what the driver's launch does for it.
#include "builtins.h"
#include "sampler/cuda/kernel.cu"

extern "C" __attribute__((visibility("default"))) const char* launch(unsigned rows, unsigned parts,
                                                                     unsigned threads,
                                                                     unsigned shared_bytes,
                                                                     const void* argument) {
  tokenrace::SampleCall call;
  std::memcpy(&call, argument, sizeof call);
  return emulator::launch({rows, parts}, threads, shared_bytes,
                          [&] { tokenrace::sample_rows(call); });
}
