#include "hopper/plan/tiers.h"

#include <algorithm>

#include "hopper/operands/fold_packed.h"
#include "hopper/plan/candidates.h"

namespace nybl::hopper {
namespace {

using core::GemmProblem;
using core::Storage;

/// MXFP4 on both sides is folded into the workspace.
std::optional<TierRange> tiers_for_folding(const GemmProblem& problem) {
  // An INT8 product is at most 96², and a sum must stay within 31 bits.
  constexpr std::int64_t kMaxInt8K = 233'000;
  constexpr std::int64_t kMinFeatures = 256;
  // Unpacked weights take a pass through the workspace on the other path too.
  const std::int64_t min_rows = problem.w.storage == Storage::packed ? 768 : 256;
  const Tier narrowest = problem.k() <= kMaxInt8K ? Tier::int8 : Tier::fp8;
  const Tier widest = problem.options.precision == Precision::fast ? Tier::fp8 : Tier::int8;
  if (problem.n() < kMinFeatures || problem.m() < min_rows * problem.w.groups ||
      narrowest > widest) {
    return std::nullopt;
  }
  return TierRange{narrowest, widest};
}

/// Float activations need a pass of their own, and the extra launches need a GEMM to hide in.
std::optional<TierRange> tiers_for_rounding(const GemmProblem& problem) {
  constexpr std::int64_t kMinRows = 256, kMinFeatures = 1536;
  constexpr double kMinWork = 2e10;
  // FP8 tensor cores drop addends far below the sum, and these kernels have no room for a second.
  constexpr std::int64_t kMaxK = 16384;
  const std::int64_t features = problem.n() * matrix_count(problem);
  const double work =
      static_cast<double>(problem.m() * features) * static_cast<double>(problem.k());
  if (problem.options.precision != Precision::fast || problem.k() > kMaxK ||
      problem.m() < kMinRows * problem.w.groups || features < kMinFeatures || work < kMinWork) {
    return std::nullopt;
  }
  return TierRange{Tier::fp8, Tier::fp8, kTopLevel};
}

/// Whether the format's scales can be folded into 8-bit values without loss.
bool has_tiers(core::Format weights) {
  switch (weights) {
    case core::Format::mxfp4:
      return true;
    case core::Format::bf16:
    case core::Format::f16:
    case core::Format::f32:
    case core::Format::fp8:
    case core::Format::nvfp4:
    case core::Format::int4:
      return false;
  }
  core::unknown_case();
}

/// A listed Config must serve under `batch_invariant` too, where its tile runs in 16 bits.
bool lists_8_bit_configs(GemmProblem problem) {
  problem.options.batch_invariant = false;
  return tiers_of(problem).has_value();
}

}  // namespace

std::optional<TierRange> tiers_of(const GemmProblem& problem) {
  if (!has_tiers(problem.w.format) || problem.options.batch_invariant || problem.k() == 0) {
    return std::nullopt;
  }
  const auto tiers =
      has_quantized_x(problem) ? tiers_for_folding(problem) : tiers_for_rounding(problem);
  const bool offered =
      tiers && offers(eight_bit_kind(problem), family_of(problem), problem.options.config);
  return offered ? tiers : std::nullopt;
}

std::vector<Config> gemm_configs(const GemmProblem& problem) {
  std::vector<Config> all = configs(kind_of(problem), family_of(problem));
  if (lists_8_bit_configs(problem)) {
    for (const Config& config : configs(eight_bit_kind(problem), family_of(problem))) {
      if (std::ranges::find(all, config) == all.end()) all.push_back(config);
    }
  }
  return all;
}

bool gemm_offers(const GemmProblem& problem, const Config& wanted) {
  const Family family = family_of(problem);
  return offers(kind_of(problem), family, wanted) ||
         (lists_8_bit_configs(problem) && offers(eight_bit_kind(problem), family, wanted));
}

}  // namespace nybl::hopper
