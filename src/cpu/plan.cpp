#include "cpu/plan.h"

#include <omp.h>

#include <algorithm>
#include <array>
#include <thread>

#include "core/arena.h"
#include "cpu/pack.h"
#include "cpu/plane.h"

namespace nybl::cpu {
namespace {

/// A tile's sums and activations then fill half of a 1 MiB L2 cache.
constexpr int kDefaultTile = 256;

/// Streams read this much of each row at a time.
constexpr int kStreamRowBytes = 2048;

// Together these keep the workspace under 64 MiB, besides the activations as integers.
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

Plan::Plan(const core::GemmProblem& problem) {
  const Config& config = problem.options.config;
  const Format format = problem.w.format;
  const std::int64_t blocks = block_count(problem.k());
  const std::int64_t padded_n = core::round_up(problem.n(), kSlabFeatures);

  integer = format == Format::mxfp4 && problem.k() >= kShortestIntegerK &&
            (problem.x.format == Format::mxfp4 || problem.options.precision == Precision::fast);
  integer_blocks_ = integer ? problem.m() * blocks : 0;
  matrices = problem.gated ? 2 : 1;
  tile_m = at_most(problem.m(), config.tile_m.value_or(kDefaultTile));
  tile_n = at_most(padded_n, config.tile_n.value_or(kDefaultTile / matrices));
  tile_n_is_free = !config.tile_n;
  split_k = config.split_k.value_or(1);

  cache_blocks_ = at_most(blocks, config.tile_k.value_or(kDefaultTile) / kBlockElements);
  stream_blocks_ =
      config.tile_k ? cache_blocks_ : at_most(blocks, kStreamRowBytes / block_bytes(format));

  const auto is_packed = [](const core::Matrix& w) { return w.storage == core::Storage::packed; };
  if (!is_packed(problem.w) || (problem.gated && !is_packed(problem.up))) {
    panel_bytes_ = slab_bytes(format, std::max(cache_blocks_, stream_blocks_));
  }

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
          .tier = integer ? "int8" : "f32",
          .reduction = split_k > 1 ? "workspace" : "",
          .config = {.tile_m = wanted.tile_m.value_or(kDefaultTile),
                     .tile_n = wanted.tile_n.value_or(kDefaultTile / matrices),
                     .tile_k = wanted.tile_k.value_or(kDefaultTile),
                     .split_k = split_k},
          .blocks = std::min(omp_get_max_threads(), max_threads)};
}

Scratch Plan::cut_scratch(std::byte* memory, std::size_t& bytes) const {
  core::Arena arena({memory, 0});
  const std::size_t rows = tile_m;
  const std::size_t x_blocks =
      std::max(rows * cache_blocks_, std::min<std::size_t>(rows, kStreamRows) * stream_blocks_);
  const std::size_t widened = rows > kStreamRows ? slab_bytes(Format::f32, cache_blocks_) : 0;
  const Scratch scratch{.sums = arena.take<float>(tile_sums()),
                        .spare_sums = arena.take<float>(integer ? rows * kSlabFeatures : 0),
                        .x = arena.take<float>(x_blocks * kBlockElements),
                        .panels = arena.take(panel_bytes_),
                        .widened = arena.take(widened)};
  bytes = arena.size();
  return scratch;
}

Workspace Plan::workspace(Buffer memory) const {
  core::Arena arena(memory);
  return {.integers = arena.take<IntegerBlock>(integer_blocks_),
          .partial_sums = arena.take<float>(tile_sums() * wave_tiles * split_k),
          .scratch = arena.take(scratch_bytes_ * max_threads),
          .bytes = arena.size()};
}

Scratch Plan::scratch(const Workspace& workspace, int thread) const {
  std::size_t bytes = 0;
  return cut_scratch(workspace.scratch + thread * scratch_bytes_, bytes);
}

}  // namespace nybl::cpu
