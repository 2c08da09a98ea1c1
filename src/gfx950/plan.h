// Chooses the tile and the split of K, from shapes and options alone.
#pragma once

#include <cstdint>
#include <vector>

#include "core/problem.h"

namespace nybl::gfx950 {

struct Plan {
  int tile_m = 0;
  int tile_n = 0;
  std::int64_t slices = 1;  ///< At most `split_k`: none is empty, unless K is 0.
  std::int64_t slice_steps = 1;
};

std::vector<Config> configs(const core::GemmProblem& problem);
Plan plan(const core::GemmProblem& problem);

}  // namespace nybl::gfx950
