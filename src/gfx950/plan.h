// Chooses the tile and the split of K, from shapes and options alone.
#pragma once

#include <cstdint>
#include <vector>

#include "core/problem.h"
#include "gfx950/tiles.h"

namespace nybl::gfx950 {

struct Plan {
  Config config{};  ///< With every field that means something here.
  bool floats = false;
  /// The workgroups that share a tile. At most `split_k`: none has an empty slice, unless K is 0.
  std::int64_t slices = 1;
  std::int64_t slice_k = 0;

  int tile_m() const { return *config.tile_m; }
  int tile_n() const { return *config.tile_n; }
  WaveGrid waves() const { return wave_grid(tile_m(), tile_n(), floats); }
};

std::vector<Config> configs(const core::GemmProblem& problem);
Plan plan(const core::GemmProblem& problem);

}  // namespace nybl::gfx950
