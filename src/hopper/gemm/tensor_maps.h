// Tells TMA where a product's operands lie.
#pragma once

#include "hopper/gemm/params.h"
#include "hopper/gemm/plan.h"

namespace nybl::hopper {

/// A tensor map over `groups` matrices of `rows` × `cols`, whose box is 128 bytes of `box_lines`
/// lines. A line is a row of a K-major matrix, and a column of an MN-major one.
CUtensorMap make_tensor_map(const core::Array& array, Route route, std::int64_t groups,
                            std::int64_t rows, std::int64_t cols, int box_lines);

/// Sets the best routes that the inputs' layouts allow.
void find_routes(GemmParams& params, Format format, Family family);

/// These make the maps, or fall back to copying by hand where the tile cannot take a route.
void map_activations(GemmParams& params, const Plan& plan);
void map_weights(GemmParams& params, const TileLayout& tile);

}  // namespace nybl::hopper
