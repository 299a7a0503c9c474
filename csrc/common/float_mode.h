// Every thread rounds alike, whatever its caller has set.
#pragma once

#include <cfenv>

namespace tokenrace {

// The caller may flush subnormals to zero, which would merge a threshold with its neighbour, and
// make a sum depend on the thread that took it.
class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    std::fegetenv(&callers_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatMode() { std::fesetenv(&callers_); }

 private:
  std::fenv_t callers_;
};

}  // namespace tokenrace
