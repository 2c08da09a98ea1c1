#include "hopper/launch/scratch.h"

#include <algorithm>

#include "core/arena.h"

namespace nybl::hopper {
namespace {

using core::Arena;
using core::GemmProblem;
using core::Matrix;
using core::Storage;

/// Whole cache lines where that costs little: a k-block that straddles two takes two requests.
std::int64_t padded_row(std::int64_t bytes) {
  return core::round_up(bytes, bytes > 128 ? 128 : 32);
}

void take_spans(const GemmProblem& problem, Arena& arena, Scratch& scratch) {
  scratch.span = arena.take<int>(1);
  if (!has_quantized_x(problem)) return;
  scratch.x_factors = arena.take<float>(problem.m());
  if (!scratch.tiers->divides_rows) return;
  scratch.row_spans[kX] = arena.take<std::uint16_t>(problem.m());
  scratch.row_spans[kW] = arena.take<std::uint16_t>(problem.n());
  const auto list = [&](std::int64_t rows) {
    return RowList{arena.take<std::int32_t>(rows), arena.take<std::int32_t>(1)};
  };
  scratch.row_tiers = {list(problem.m()), list(problem.m()), list(problem.n())};
}

void take_folded(const GemmProblem& problem, Arena& arena, Scratch& scratch) {
  const std::int64_t row_bytes = padded_row(problem.k());
  for (int i = kX; i <= (has_quantized_x(problem) ? kW : kX); ++i) {
    const std::int64_t rows = i == kX ? problem.m() : problem.w.groups * problem.n();
    scratch.folded[i] = {arena.take<std::uint8_t>(rows * row_bytes), row_bytes,
                         arena.take<float>(rows)};
  }
}

void take_wide(const GemmProblem& problem, Arena& arena, Scratch& scratch) {
  const int terms = bf16_terms(problem);
  if (terms == 0) return;
  const std::int64_t row = core::round_up(problem.k(), 8);
  const std::int64_t term = rows_per_pass(problem) * row;
  scratch.wide_x = {arena.take<std::uint16_t>(terms * term), DType::bf16, term, row, 1};
}

void take_packed(const GemmProblem& problem, Arena& arena, Scratch& scratch) {
  for (int i = 0; i < matrix_count(problem); ++i) {
    const Matrix& w = weights(problem, i);
    if (is_packed(kind_of(problem)) && w.storage != Storage::packed) {
      scratch.packed_tiles[i] = arena.take(packed_size(w));
    }
  }
}

}  // namespace

int bf16_terms(const GemmProblem& problem) {
  if (!takes_x_terms(kind_of(problem))) return 0;
  switch (problem.x.format) {
    case core::Format::bf16:
      return 0;
    case core::Format::mxfp4:
      return 1;
    case core::Format::f16:
    case core::Format::fp8:
      return 2;
    case core::Format::f32:
    case core::Format::nvfp4:
    case core::Format::int4:
      break;
  }
  core::unknown_case();
}

std::int64_t rows_per_pass(const GemmProblem& problem) {
  constexpr std::int64_t kSpareElements = 16 << 20;
  const bool halves =
      bf16_terms(problem) == 2 && !problem.grouped && problem.m() * problem.k() > kSpareElements;
  return halves ? core::ceil_div(problem.m(), 2) : problem.m();
}

Scratch::Scratch(const GemmProblem& problem, Buffer workspace) : tiers(tiers_of(problem)) {
  Arena arena(workspace);
  split.partials = arena.take<float>(kPartialBytes / sizeof(float));
  split.flags = arena.take<std::uint64_t>(std::size_t{kMaxBlocks} * kFlagsPerBlock);
  if (tiers) take_spans(problem, arena, *this);
  const bool every_tier_packs = !has_quantized_x(problem);
  if (every_tier_packs) take_packed(problem, arena, *this);
  Arena shared = arena;
  if (tiers && is_8_bit(tiers->kind)) take_folded(problem, shared, *this);
  take_wide(problem, arena, *this);
  if (!every_tier_packs) take_packed(problem, arena, *this);
  bytes = std::max(arena.size(), shared.size());
}

}  // namespace nybl::hopper
