// Marks a function of a library's C interface. All else is hidden.
#pragma once

#define TOKENRACE_EXPORT extern "C" __attribute__((visibility("default")))
