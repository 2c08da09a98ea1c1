#include "hopper/plan/plan.h"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <unordered_map>

#include "hopper/plan/candidates.h"

namespace nybl::hopper {
namespace {

struct HashSizes {
  std::size_t operator()(const Workload& work) const {
    return (work.tokens * 1'000'003ULL + work.features) * 10'007 + work.k_blocks;
  }
};

/// Only the device knows each group's rows, so their sum to within 6% says as much.
Workload with_rough_tokens(Workload work) {
  if (work.groups == 1 || !work.is_ragged) return work;
  const auto step = std::bit_floor(static_cast<std::uint64_t>(work.tokens) / 16 | 1);
  work.tokens = core::round_up(work.tokens, static_cast<std::int64_t>(step));
  return work;
}

}  // namespace

Plan plan(const Workload& workload) {
  // A search takes as long as several calls, and a server meets the same sizes over and over.
  constexpr std::size_t kMostRemembered = 4096;
  thread_local std::unordered_map<Workload, Plan, HashSizes> remembered;
  const Workload work = with_rough_tokens(workload);
  if (const auto found = remembered.find(work); found != remembered.end()) return found->second;
  if (remembered.size() == kMostRemembered) remembered.clear();
  const Plan best = std::ranges::min(candidates(work), {}, &Plan::cycles);
  return remembered[work] = best;
}

}  // namespace nybl::hopper
