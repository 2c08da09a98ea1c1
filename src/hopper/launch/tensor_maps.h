// Tells TMA where a GEMM's operands lie.
#pragma once

#include "hopper/mainloop/params.h"
#include "hopper/plan/plan.h"

namespace nybl::hopper {

/// A tensor map over `groups` matrices of `rows` × `cols`, whose box is 128 bytes of `box_lines`
/// lines. A line is a row of a K-major matrix, and a column of an MN-major one.
CUtensorMap make_tensor_map(const core::Array& array, LoadPath path, std::int64_t groups,
                            std::int64_t rows, std::int64_t cols, int box_lines);

/// Sets the best load paths that the inputs' layouts allow.
void find_load_paths(GemmParams& params, OperandKind kind, Family family);

/// These make the maps, or fall back to copying without TMA where the tile cannot take a path.
void map_activations(GemmParams& params, const Plan& plan);
void map_weights(GemmParams& params, const TileLayout& tile);

/// Whether 16-bit `x` suits the gathered path.
bool can_gather(const core::Matrix& x);

/// If TMA can write it. This comes before `map_activations`, since the two share a map's room.
void map_output(GemmParams& params);

}  // namespace nybl::hopper
