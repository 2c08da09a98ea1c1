// How products are cut up, and the workspace that this needs. Of all these choices only `split_k`,
// `arithmetic` and `sums_runs` change a result's bits, and none depends on the rows or the threads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/problem.h"
#include "cpu/kernels.h"
#include "cpu/rows.h"
#include "nybl/explain.h"

namespace nybl::cpu {

std::vector<Config> all_configs();

enum class Arithmetic : std::uint8_t { fp32, integer, bf16 };

/// The rows of sums that a tile of this height keeps: AMX writes whole tiles.
inline int padded_rows(int rows) {
  return rows <= kAmxRows ? rows : core::round_up(rows, kAmxRows);
}

/// One thread's memory.
struct Scratch {
  float* sums = nullptr;        ///< [slab][row][feature], for the gate and then for `up`.
  float* spare_sums = nullptr;  ///< One slab.
  void* x = nullptr;            ///< A chunk of the tile's rows, unless all of x is shared.
  std::byte* panels = nullptr;
  std::byte* widened = nullptr;
};

struct Workspace {
  IntegerBlock* integers = nullptr;  ///< All of x, for the integer product.
  Bf16Rows terms{};                  ///< All of x, for the BF16 product, if the plan shares it.
  FoldedPlanes folded{};             ///< All of x, if the plan folds it.
  float* partial_sums = nullptr;     ///< For split-K: [tile of the wave][split][Plan::tile_sums()]
  std::byte* scratch = nullptr;
  std::size_t bytes = 0;
};

/// Serves every problem up to the size of the one that it is made for.
struct Plan {
  /// With `one_x`, all products read rows of `problem.x`.
  explicit Plan(const core::GemmProblem& problem, bool one_x = true);

  Arithmetic arithmetic = Arithmetic::fp32;
  int terms = 1;              ///< Of x, in the BF16 product.
  bool shares_terms = false;  ///< Whether they are made once for all tiles.
  bool sums_runs = false;     ///< Whether AMX sums each `kFoldBlocks` of MXFP4 operands apart.
  bool folds = false;         ///< Whether it may do so in integers, which gives the same bits.
  bool mends = false;         ///< Whether sums that are not finite are computed again.
  int matrices = 1;           ///< 2 if gated.
  int tile_m = 0;
  int tile_n = 0;
  bool tile_n_is_free = false;  ///< Whether tiles may narrow to keep all threads busy.
  int split_k = 1;
  int wave_tiles = 0;  ///< The tiles whose partial sums are kept at one time.
  int max_threads = 0;
  int cache_blocks = 0;  ///< The blocks of K in a slab that is widened or dequantised.

  /// The blocks of K that a tile of this height takes at a time. Few rows stream long chunks of
  /// weights, and more share short ones, which stay in the cache.
  int chunk_blocks(int rows) const { return rows <= stream_rows_ ? stream_blocks_ : tall_blocks_; }
  /// The same in the FP32 product, which also mends the sums of the others.
  int fp32_chunk_blocks(int rows) const {
    return rows <= kStreamRows ? fp32_stream_blocks_ : cache_blocks;
  }
  std::int64_t tile_sums() const { return std::int64_t{matrices} * padded_rows(tile_m) * tile_n; }

  /// For `explain`: the largest tile, and the most threads.
  Step step(const Config& wanted) const;

  /// Without memory, this only measures.
  Workspace workspace(Buffer memory = {}) const;
  Scratch scratch(const Workspace& workspace, int thread) const;

 private:
  void choose_folding(const core::GemmProblem& problem);
  void choose_chunks(const core::GemmProblem& problem);
  Scratch cut_scratch(std::byte* memory, std::size_t& bytes) const;

  int stream_rows_ = kStreamRows;
  int stream_blocks_ = 0;
  int tall_blocks_ = 0;
  int fp32_stream_blocks_ = 0;
  std::int64_t x_rows_ = 0;
  std::int64_t k_blocks_ = 0;
  std::int64_t term_blocks_ = 0;
  std::int64_t folded_lines_ = 0;
  std::int64_t folded_units_ = 0;
  std::int64_t widened_bytes_ = 0;
  std::int64_t panel_bytes_ = 0;
  std::size_t scratch_bytes_ = 0;
};

}  // namespace nybl::cpu
