// One thread's work on one tile of the output.
#pragma once

#include <cstdint>

#include "core/problem.h"
#include "cpu/plan.h"

namespace nybl::cpu {

/// out = alpha·(what `problem` gives for the weights of `group`) + beta·out
struct Product {
  core::GemmProblem problem{};
  std::int64_t group = 0;
  float alpha = 1;
  float beta = 0;
};

struct Tile {
  const Product* product = nullptr;
  std::int64_t row = 0;
  std::int64_t feature = 0;
  int rows = 0;
  int slabs = 0;

  std::int64_t slab_sums() const { return std::int64_t{padded_rows(rows)} * kSlabFeatures; }
  std::int64_t sum_count() const { return slab_sums() * slabs * (product->problem.gated ? 2 : 1); }
};

/// Sets `sums` to the tile's sums over part `split` of K.
void sum_tile(const Plan& plan, const Tile& tile, int split, const Workspace& workspace,
              const Scratch& scratch, float* sums);

/// Turns a tile's sums into its outputs, and spoils them.
void finish_tile(const Tile& tile, float* sums);

}  // namespace nybl::cpu
