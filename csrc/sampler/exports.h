// What every sampler library exports. Include it in one file of each.
#pragma once

#include "common/visibility.h"
#include "sampler/call.h"

// Python compares these with its own, since a stale library would misread every pointer.
TOKENRACE_EXPORT int32_t tokenrace_call_size() { return sizeof(tokenrace::SampleCall); }
TOKENRACE_EXPORT int32_t tokenrace_row_size() { return sizeof(tokenrace::RowSettings); }
