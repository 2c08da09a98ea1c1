// All threads are OpenMP's, so that the process's one pool and its thread count are respected.
#pragma once

#include <omp.h>

#include <algorithm>
#include <cfenv>
#include <cstdint>

#include "core/fork.h"

namespace nybl::cpu {

/// Threads that flush subnormals or round otherwise would make results depend on who computes them.
class DefaultFloatEnvironment {
 public:
  DefaultFloatEnvironment() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatEnvironment() { std::fesetenv(&saved_); }
  DefaultFloatEnvironment(const DefaultFloatEnvironment&) = delete;
  DefaultFloatEnvironment& operator=(const DefaultFloatEnvironment&) = delete;

 private:
  std::fenv_t saved_{};
};

/// Waking threads costs about as much as handling this many elements.
inline constexpr std::int64_t kElementsWorthThreads = 1 << 15;

/// Runs `body`, which must not throw, on every thread or on the caller's alone. No size in between
/// is used, because libgomp ends the threads that a smaller team leaves out.
template <class Body>
void run_team(bool threaded, const Body& body) {
  const auto run = [&] {
#pragma omp parallel if (threaded)
    {
      const DefaultFloatEnvironment environment;
      body();
    }
  };
  if (threaded && core::survived_fork() && omp_get_max_threads() > 1 && omp_in_parallel() == 0) {
    core::run_on_deputy(run);
  } else {
    run();
  }
}

/// Calls `body(i)` for each i below `count`; each call handles about `elements` elements.
template <class Body>
void parallel_for(std::int64_t count, std::int64_t elements, const Body& body) {
  run_team(count > std::max<std::int64_t>(1, kElementsWorthThreads / (elements + 1)), [&] {
#pragma omp for schedule(static) nowait
    for (std::int64_t i = 0; i < count; ++i) body(i);
  });
}

}  // namespace nybl::cpu
