// How products are cut up, and the workspace that this needs. Of all these choices only `split_k`
// and `integer` change a result's bits, and neither depends on the rows or on the threads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/problem.h"
#include "cpu/kernels.h"
#include "nybl/explain.h"

namespace nybl::cpu {

std::vector<Config> all_configs();

/// One thread's memory.
struct Scratch {
  float* sums = nullptr;        ///< [slab][row][feature], for the gate and then for `up`.
  float* spare_sums = nullptr;  ///< One slab.
  float* x = nullptr;
  std::byte* panels = nullptr;
  std::byte* widened = nullptr;
};

struct Workspace {
  IntegerBlock* integers = nullptr;  ///< All of x, for the integer product.
  float* partial_sums = nullptr;     ///< For split-K: [tile of the wave][split][Plan::tile_sums()]
  std::byte* scratch = nullptr;
  std::size_t bytes = 0;
};

/// Serves every problem up to the size of the one that it is made for.
struct Plan {
  explicit Plan(const core::GemmProblem& problem);

  bool integer = false;
  int matrices = 1;  ///< 2 if gated.
  int tile_m = 0;
  int tile_n = 0;
  bool tile_n_is_free = false;  ///< Whether tiles may narrow to keep all threads busy.
  int split_k = 1;
  int wave_tiles = 0;  ///< The tiles whose partial sums are kept at one time.
  int max_threads = 0;

  /// The blocks of K that a tile of this height takes at a time.
  int chunk_blocks(int rows) const { return rows <= kStreamRows ? stream_blocks_ : cache_blocks_; }
  std::int64_t tile_sums() const { return std::int64_t{matrices} * tile_m * tile_n; }

  /// For `explain`: the largest tile, and the most threads.
  Step step(const Config& wanted) const;

  /// Without memory, this only measures.
  Workspace workspace(Buffer memory = {}) const;
  Scratch scratch(const Workspace& workspace, int thread) const;

 private:
  Scratch cut_scratch(std::byte* memory, std::size_t& bytes) const;

  int stream_blocks_ = 0;
  int cache_blocks_ = 0;
  std::int64_t integer_blocks_ = 0;
  std::int64_t panel_bytes_ = 0;
  std::size_t scratch_bytes_ = 0;
};

}  // namespace nybl::cpu
