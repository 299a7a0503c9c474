// Whether this build and this machine can use AMX, Intel's matrix unit.
#pragma once

// A compiler that has either header comes with an assembler that knows the instructions.
#if defined(__x86_64__) && defined(__linux__) && \
    (__has_include(<amxbf16intrin.h>) || __has_include(<amxintrin.h>))
#define TOKENRACE_KNOWS_AMX
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace tokenrace {

// Linux gives the registers only to a process that asks for them.
inline bool request_amx() {
#ifdef TOKENRACE_KNOWS_AMX
  constexpr int kBfloat16Bit = 22, kRequestState = 0x1023, kTileData = 18;
  unsigned a, b, c, features;
  return __get_cpuid_count(7, 0, &a, &b, &c, &features) && features >> kBfloat16Bit & 1 &&
         syscall(SYS_arch_prctl, kRequestState, kTileData) == 0;
#else
  return false;
#endif
}

}  // namespace tokenrace
