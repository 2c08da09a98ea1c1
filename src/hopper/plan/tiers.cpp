#include "hopper/plan/tiers.h"

#include <algorithm>
#include <bit>

#include "hopper/operands/fold_packed.h"
#include "hopper/plan/candidates.h"

namespace nybl::hopper {
namespace {

using core::GemmProblem;
using core::Storage;

/// MXFP4 on both sides is folded into the workspace.
std::optional<Tiers> tiers_for_folding(const GemmProblem& problem) {
  // An INT8 product is at most 96², and a sum must stay within 31 bits.
  constexpr std::int64_t kMaxInt8K = 233'000;
  constexpr std::int64_t kMinFeatures = 256;
  // Unpacked weights take a pass through the workspace on the other path too.
  const std::int64_t min_rows = problem.w.storage == Storage::packed ? 768 : 256;
  const bool is_fast = problem.options.precision == Precision::fast;
  const int int8_span = problem.k() <= kMaxInt8K ? kInt8Span : -1;
  const int span = is_fast ? kFp8Span : int8_span;
  if (problem.n() < kMinFeatures || problem.m() < min_rows * problem.w.groups || span < 0) {
    return std::nullopt;
  }
  return Tiers{OperandKind::fp8, span, int8_span, !is_fast && !problem.grouped};
}

/// Extra launches need a GEMM to hide in.
bool is_large(const GemmProblem& problem, std::int64_t rows_per_group, double products) {
  const auto outputs = static_cast<double>(problem.m() * problem.n() * matrix_count(problem));
  return problem.m() >= rows_per_group * problem.w.groups &&
         outputs * static_cast<double>(problem.k()) >= products;
}

/// Float activations need a pass of their own, which many features must share.
bool rounding_pays(const GemmProblem& problem, std::int64_t rows_per_expert) {
  // FP8 tensor cores drop addends far below the sum, and these kernels have no room for a second.
  constexpr std::int64_t kMaxK = 16384;
  // An expert layer rounds each token once for all its choices.
  const std::int64_t min_features = problem.grouped && problem.gated ? 384 : 1536;
  return problem.options.precision == Precision::fast && problem.k() <= kMaxK &&
         problem.n() * matrix_count(problem) >= min_features &&
         is_large(problem, problem.grouped ? rows_per_expert : 256, problem.grouped ? 5e9 : 2e10);
}

/// Folding saves little over decoding. A pass over every choice's row needs more rows to pay than
/// one over the tokens, and so do narrow experts.
std::int64_t rows_worth_folding(const GemmProblem& problem) {
  const bool is_narrow = std::min(problem.n(), problem.k()) < 1024;
  if (problem.gated) return is_narrow ? 128 : 96;
  return is_narrow ? 224 : 160;
}

std::optional<Tiers> tiers_for_mxfp4(const GemmProblem& problem) {
  if (has_quantized_x(problem)) return tiers_for_folding(problem);
  if (rounding_pays(problem, rows_worth_folding(problem))) {
    return Tiers{OperandKind::w4a8, kTopLevel};
  }
  if (problem.x.format == core::Format::f16 && is_large(problem, 128, 4e9)) {
    return Tiers{OperandKind::mxfp4_f16, kF16Span};
  }
  return std::nullopt;
}

/// The sums change units once a k-block, so a scale must hold for all of it. Nothing is left to
/// decode, so this pays for fewer rows.
std::optional<Tiers> tiers_for_fp8(const GemmProblem& problem) {
  const int block = problem.w.scaling.block.cols;
  const bool holds = block % k_block_elements(OperandKind::w8a8) == 0 || block >= problem.k();
  if (!holds || has_quantized_x(problem) || !rounding_pays(problem, 48)) return std::nullopt;
  return Tiers{OperandKind::w8a8};
}

std::optional<Tiers> tiers_for_format(const GemmProblem& problem) {
  if (problem.k() == 0) return std::nullopt;
  switch (problem.w.format) {
    case core::Format::mxfp4:
      return tiers_for_mxfp4(problem);
    case core::Format::fp8:
      return tiers_for_fp8(problem);
    case core::Format::bf16:
    case core::Format::f16:
    case core::Format::f32:
    case core::Format::nvfp4:
    case core::Format::int4:
      return std::nullopt;
  }
  core::unknown_case();
}

}  // namespace

std::optional<Tiers> tiers_of(const GemmProblem& problem) {
  if (problem.options.batch_invariant) return std::nullopt;
  const auto tiers = tiers_for_format(problem);
  const bool offered = tiers && offers(tiers->kind, family_of(problem), problem.options.config);
  return offered ? tiers : std::nullopt;
}

bool reads_plain_weights(const GemmProblem& p) {
  const auto is_aligned = [](const core::Array& a, std::int64_t bytes) {
    const auto all = std::bit_cast<std::int64_t>(a.data) | a.row_stride | a.group_stride;
    return a.col_stride == 1 && a.row_stride > 0 && all % bytes == 0 && all >= 0 &&
           std::max(a.row_stride, a.group_stride) < 1LL << 38;
  };
  // Each 32 rows decode the weights again. x borrows the room of the packed weights.
  constexpr std::int64_t kMostRows = 64;
  return p.w.format == core::Format::mxfp4 && p.w.storage == Storage::strided &&
         (p.x.format == core::Format::bf16 || p.x.format == core::Format::mxfp4) && !p.activation &&
         !p.options.batch_invariant && p.options.config == Config{} &&
         p.m() <= p.w.groups * std::min(kMostRows, p.n() / 4) && p.k() > 0 &&
         p.k() % (2 * kPlainRowBytes) == 0 && is_aligned(p.w.values, 16) &&
         is_aligned(p.w.scales, 4) && (p.w.groups == 1 || p.w.values.group_stride > 0);
}

// A listed Config must serve under `batch_invariant` too, where its tile runs in 16 bits.

std::vector<Config> gemm_configs(const GemmProblem& problem) {
  std::vector<Config> all = configs(kind_of(problem), family_of(problem));
  if (const auto tiers = tiers_for_format(problem)) {
    for (const Config& config : configs(tiers->kind, family_of(problem))) {
      if (std::ranges::find(all, config) == all.end()) all.push_back(config);
    }
  }
  return all;
}

bool gemm_offers(const GemmProblem& problem, const Config& wanted) {
  if (offers(kind_of(problem), family_of(problem), wanted)) return true;
  const auto tiers = tiers_for_format(problem);
  return tiers && offers(tiers->kind, family_of(problem), wanted);
}

}  // namespace nybl::hopper
