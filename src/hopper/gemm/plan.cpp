#include "hopper/gemm/plan.h"

#include <algorithm>
#include <array>
#include <utility>

#include "hopper/gemm/candidates.h"

namespace nybl::hopper {

Plan plan(const Workload& workload) {
  // A model asks for the same few plans over and over.
  constexpr std::size_t kRemembered = 16;
  thread_local std::array<std::pair<Workload, Plan>, kRemembered> recent;
  thread_local std::size_t oldest = 0;
  for (const auto& [known, answer] : recent) {
    if (known == workload) return answer;
  }
  auto& entry = recent[oldest++ % kRemembered];
  entry = {workload, std::ranges::min(candidates(workload), {}, &Plan::cycles)};
  return entry.second;
}

}  // namespace nybl::hopper
