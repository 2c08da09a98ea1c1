#include "hopper/scratch.h"

#include <algorithm>

#include "core/arena.h"
#include "hopper/formats.h"
#include "hopper/packed_size.h"

namespace nybl::hopper {
namespace {

using core::Arena;
using core::GemmProblem;
using core::Matrix;
using core::Storage;

/// Whole cache lines where that costs little: a chunk that straddles two takes two requests.
std::int64_t padded_row(std::int64_t bytes) {
  return core::round_up(bytes, bytes > 128 ? 128 : 32);
}

void take_factors(const GemmProblem& problem, Arena& arena, Scratch& scratch) {
  scratch.found = arena.take<Tier>(1);
  scratch.folded[kX].factors = arena.take<float>(problem.m());
  for (int i = 0; i < matrix_count(problem); ++i) {
    scratch.folded[kW + i].factors = arena.take<float>(problem.w.groups * problem.n());
  }
}

void take_folded(const GemmProblem& problem, Arena& arena, Scratch& scratch) {
  const std::int64_t row_bytes = padded_row(problem.k());
  for (int i = kX; i <= (problem.x.dtype == DType::mxfp4 ? kW : kX); ++i) {
    const std::int64_t rows = i == kX ? problem.m() : problem.w.groups * problem.n();
    scratch.folded[i].values = arena.take<std::uint8_t>(rows * row_bytes);
    scratch.folded[i].row_bytes = row_bytes;
  }
}

void take_wide(const GemmProblem& problem, Arena& arena, Scratch& scratch) {
  if (problem.w.dtype != DType::mxfp4 || problem.x.dtype == DType::bf16) return;
  const std::int64_t row = core::round_up(problem.k(), 8);
  const std::int64_t term = rows_per_pass(problem) * row;
  const int terms = problem.x.dtype == DType::f16 ? 2 : 1;
  scratch.wide_x = {arena.take<std::uint16_t>(terms * term), DType::bf16, term, row, 1};
}

void take_patches(const GemmProblem& problem, Arena& arena, Scratch& scratch) {
  for (int i = 0; i < matrix_count(problem); ++i) {
    const Matrix& w = weights(problem, i);
    if (w.dtype == DType::mxfp4 && w.storage != Storage::packed) {
      scratch.patches[i] = arena.take(packed_bytes(w));
    }
  }
}

}  // namespace

std::int64_t rows_per_pass(const GemmProblem& problem) {
  constexpr std::int64_t kSpareElements = 16 << 20;
  const bool halves = problem.x.dtype == DType::f16 && problem.w.dtype == DType::mxfp4 &&
                      !problem.grouped && problem.m() * problem.k() > kSpareElements;
  return halves ? core::ceil_div(problem.m(), 2) : problem.m();
}

Scratch::Scratch(const GemmProblem& problem, bool has_tiers, Buffer workspace) {
  Arena arena(workspace);
  split.sums = arena.take<float>(kPartialSumBytes / sizeof(float));
  split.flags = arena.take<std::uint64_t>(std::size_t{kMaxBlocks} * kFlagsPerBlock);
  if (has_tiers) take_factors(problem, arena, *this);
  const bool every_tier_packs = problem.x.dtype != DType::mxfp4;
  if (every_tier_packs) take_patches(problem, arena, *this);
  Arena shared = arena;
  if (has_tiers) take_folded(problem, shared, *this);
  take_wide(problem, arena, *this);
  if (!every_tier_packs) take_patches(problem, arena, *this);
  bytes = std::max(arena.size(), shared.size());
}

}  // namespace nybl::hopper
