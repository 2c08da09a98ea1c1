#include "cpu/plan.h"

#include <omp.h>

#include <algorithm>
#include <array>
#include <thread>

#include "core/arena.h"
#include "cpu/plane.h"
#include "cpu/select.h"
#include "cpu/slabs.h"

namespace nybl::cpu {
namespace {

/// A tile's sums and activations then fill half of a 1 MiB L2 cache.
constexpr int kDefaultTile = kTallestTile;

/// Streams read this much of each row at a time.
constexpr int kStreamRowBytes = 2048;

// Together these keep the workspace under 64 MiB, besides two bytes for each element of x and w.
constexpr std::int64_t kTermsBudget = std::int64_t{3} << 20;
constexpr std::int64_t kFoldedBudget = std::int64_t{384} << 10;
constexpr std::int64_t kScratchBudget = std::int64_t{52} << 20;
constexpr std::int64_t kPartialSumsBudget = std::int64_t{8} << 20;

/// Below this, padding K to whole blocks could cost more than two bytes of workspace per element.
constexpr int kShortestIntegerK = 64;

/// A constant of the machine, so that a workspace stays large enough when the thread count changes.
int processor_count() {
  static const int count = std::max(8, static_cast<int>(std::thread::hardware_concurrency()));
  return count;
}

int at_most(std::int64_t value, std::int64_t limit) {
  return static_cast<int>(std::max<std::int64_t>(1, std::min(value, limit)));
}

/// The BF16 numbers whose sum is exactly a weight, but for any scale that its sums take.
int weight_terms(const core::Matrix& w) {
  switch (w.format) {
    case Format::bf16:
    case Format::mxfp4:
    case Format::fp8:
    case Format::nvfp4:
      return 1;
    case Format::int4:
      return w.scaling.dtype == DType::bf16 ? 1 : 2;
    case Format::f16:
      return 2;
    case Format::f32:
      return 3;
  }
  core::unknown_case();
}

/// FP8 activations are dequantised to FP32.
int x_terms(const core::Matrix& x) {
  return weight_terms({.format = x.format == Format::fp8 ? Format::f32 : x.format});
}

Arithmetic arithmetic_for(const core::GemmProblem& problem) {
  const Bf16Kernels* bf16 = instruction_set().bf16;
  const bool tiles = bf16 != nullptr && bf16->tiles;
  // Scaling each block of integer sums takes longer than AMX needs for the block in BF16. Its own
  // integers are a part of the BF16 product.
  if (!tiles && problem.w.format == Format::mxfp4 && problem.k() >= kShortestIntegerK &&
      (problem.x.format == Format::mxfp4 || problem.options.precision == Precision::fast)) {
    return Arithmetic::integer;
  }
  const int products = x_terms(problem.x) * weight_terms(problem.w);
  return bf16 != nullptr && products <= (tiles ? 4 : 1) ? Arithmetic::bf16 : Arithmetic::fp32;
}

}  // namespace

std::vector<Config> all_configs() {
  constexpr std::array<std::array<int, 3>, 3> kTiles = {
      {{16, 64, 64}, {64, 64, 64}, {kDefaultTile, kDefaultTile, kDefaultTile}}};
  std::vector<Config> configs;
  for (const auto& tile : kTiles) {
    for (const int split_k : {1, 2, 4, 8}) {
      configs.push_back(
          {.tile_m = tile[0], .tile_n = tile[1], .tile_k = tile[2], .split_k = split_k});
    }
  }
  return configs;
}

Plan::Plan(const core::GemmProblem& problem, bool one_x)
    : arithmetic(arithmetic_for(problem)),
      terms(x_terms(problem.x)),
      mends(arithmetic != Arithmetic::fp32 || is_scaled(problem.w.format)),
      x_rows_(problem.m()),
      k_blocks_(block_count(problem.k())) {
  const Config& config = problem.options.config;
  const std::int64_t padded_n = core::round_up(problem.n(), kSlabFeatures);

  if (arithmetic == Arithmetic::bf16 && one_x) {
    // The room is kept even where it is too small, so that fewer rows never need more workspace.
    const std::int64_t needed = Bf16Rows::size(x_rows_, k_blocks_, terms);
    const std::int64_t room = (2 * problem.m() * problem.k() + kTermsBudget) / kLineBytes;
    term_blocks_ = std::min(needed, room);
    shares_terms = needed <= room;
  }
  sums_runs = arithmetic == Arithmetic::bf16 && bf16_kernels().tiles &&
              problem.x.format == Format::mxfp4 && problem.w.format == Format::mxfp4 &&
              problem.k() >= std::int64_t{kFoldBlocks} * kBlockElements;
  if (sums_runs) choose_folding(problem);
  matrices = problem.gated ? 2 : 1;
  tile_m = at_most(problem.m(), config.tile_m.value_or(kDefaultTile));
  tile_n = at_most(padded_n, config.tile_n.value_or(kDefaultTile / matrices));
  tile_n_is_free = !config.tile_n;
  split_k = config.split_k.value_or(1);
  choose_chunks(problem);

  cut_scratch(nullptr, scratch_bytes_);
  max_threads =
      at_most(processor_count(), kScratchBudget / static_cast<std::int64_t>(scratch_bytes_));
  if (split_k > 1) {
    const std::int64_t tile_bytes = split_k * tile_sums() * std::int64_t{sizeof(float)};
    wave_tiles = at_most(std::int64_t{4} * max_threads, kPartialSumsBudget / tile_bytes);
  }
}

Step Plan::step(const Config& wanted) const {
  return {.kernel = "gemm",
          .tier = arithmetic == Arithmetic::integer || folds ? "int8"
                  : arithmetic == Arithmetic::bf16           ? "bf16"
                                                             : "f32",
          .reduction = split_k > 1 ? "workspace" : "",
          .config = {.tile_m = wanted.tile_m.value_or(kDefaultTile),
                     .tile_n = wanted.tile_n.value_or(kDefaultTile / matrices),
                     .tile_k = wanted.tile_k.value_or(kDefaultTile),
                     .split_k = split_k},
          .blocks = std::min(omp_get_max_threads(), max_threads)};
}

/// The terms use up x's share of the workspace, so the integers must fit in that of the weights.
void Plan::choose_folding(const core::GemmProblem& problem) {
  const std::int64_t most_rows =
      std::max(problem.n() * problem.w.groups * 3 / 2, kFoldedBudget / problem.k());
  const std::int64_t rows = std::min(x_rows_, most_rows);
  folded_lines_ = FoldedPlanes::line_count(rows, k_blocks_);
  folded_units_ = FoldedPlanes::unit_count(rows, k_blocks_);
  folds = shares_terms && rows == x_rows_;
}

void Plan::choose_chunks(const core::GemmProblem& problem) {
  const Format format = problem.w.format;
  const bool is_fp8 = format == Format::fp8;
  const bool copies = !is_packed(problem.w) || (problem.gated && !is_packed(problem.up)) || is_fp8;
  const auto blocks = [&](std::int64_t by_default) {
    const std::optional<int>& tile_k = problem.options.config.tile_k;
    const std::int64_t wanted = tile_k ? *tile_k / kBlockElements : by_default;
    return at_most(k_blocks_, core::round_up(wanted, is_fp8 ? kFp8SumBlocks : 1));
  };

  tall_blocks_ = cache_blocks = blocks(kDefaultTile / kBlockElements);
  stream_blocks_ = fp32_stream_blocks_ = blocks(kStreamRowBytes / block_bytes(format));
  const std::int64_t float_bytes = slab_bytes(Format::f32, cache_blocks);

  const bool tiles = arithmetic == Arithmetic::bf16 && bf16_kernels().tiles;
  if (tiles) stream_rows_ = kAmxBandRows;
  // A chunk is as long as its copies allow: of the weights, or of so many rows of x.
  if (shares_terms && !copies) stream_blocks_ = blocks(k_blocks_);
  if (tiles && !shares_terms) stream_blocks_ = std::min(stream_blocks_, 4 * cache_blocks);
  if (tiles || tile_m > kStreamRows) {
    widened_bytes_ = float_bytes + (is_scaled(format) ? float_bytes / kHalfElements : 0);
  }
  if (sums_runs) {
    tall_blocks_ = kFoldBlocks;
    stream_blocks_ = core::round_up(stream_blocks_, kFoldBlocks);
    widened_bytes_ = std::max<std::int64_t>(widened_bytes_, kFoldedScratchBytes);
  }
  if (copies) {
    panel_bytes_ =
        slab_bytes(format, std::max({tall_blocks_, stream_blocks_, fp32_stream_blocks_}));
  }
  if (is_scaled(format)) panel_bytes_ = std::max(panel_bytes_, float_bytes);
}

Scratch Plan::cut_scratch(std::byte* memory, std::size_t& bytes) const {
  core::Arena arena({memory, 0});
  // The largest chunk of x is that of the tallest tile, or of the tallest that streams.
  std::size_t x_bytes = 0;
  for (const int rows : {tile_m, std::min(tile_m, kStreamRows), std::min(tile_m, kAmxBandRows)}) {
    x_bytes = std::max(x_bytes, sizeof(float) * kBlockElements * rows * fp32_chunk_blocks(rows));
    if (arithmetic != Arithmetic::bf16 || shares_terms) continue;
    x_bytes =
        std::max(x_bytes, sizeof(Bf16Block) * Bf16Rows::size(rows, chunk_blocks(rows), terms));
  }
  const int spare_rows = mends ? padded_rows(tile_m) : 0;
  const Scratch scratch{.sums = arena.take<float>(tile_sums()),
                        .spare_sums = arena.take<float>(std::int64_t{spare_rows} * kSlabFeatures),
                        .x = arena.take(x_bytes),
                        .panels = arena.take(panel_bytes_),
                        .widened = arena.take(widened_bytes_)};
  bytes = arena.size();
  return scratch;
}

Workspace Plan::workspace(Buffer memory) const {
  core::Arena arena(memory);
  const std::int64_t integer_blocks = arithmetic == Arithmetic::integer ? x_rows_ * k_blocks_ : 0;
  return {.integers = arena.take<IntegerBlock>(integer_blocks),
          .terms = {arena.take<Bf16Block>(term_blocks_), x_rows_, terms},
          .folded = {arena.take<FoldedLine>(folded_lines_), arena.take<float>(folded_units_),
                     x_rows_ | 1},
          .partial_sums = arena.take<float>(tile_sums() * wave_tiles * split_k),
          .scratch = arena.take(scratch_bytes_ * max_threads),
          .bytes = arena.size()};
}

Scratch Plan::scratch(const Workspace& workspace, int thread) const {
  std::size_t bytes = 0;
  return cut_scratch(workspace.scratch + thread * scratch_bytes_, bytes);
}

}  // namespace nybl::cpu
