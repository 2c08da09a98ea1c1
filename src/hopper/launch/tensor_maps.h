// Tells TMA where a GEMM's operands lie.
#pragma once

#include "hopper/mainloop/params.h"
#include "hopper/plan/plan.h"

namespace nybl::hopper {

/// A tensor map over `groups` matrices of `rows` × `cols`, whose box is `box_bytes` of `box_lines`
/// lines. A line is a row of a K-major matrix, and a column of an MN-major one.
CUtensorMap make_tensor_map(const core::Array& array, LoadPath path, std::int64_t groups,
                            std::int64_t rows, std::int64_t cols, int box_lines,
                            int box_bytes = kKBlockBytes);

/// Sets the best load paths that the inputs' layouts allow.
void find_load_paths(GemmParams& params, OperandKind kind, Family family);

/// These make the maps, or fall back to copying without TMA where the tile cannot take a path.
void map_activations(GemmParams& params, const Plan& plan, bool has_last_map);
void map_weights(GemmParams& params, OperandKind kind, const TileLayout& tile);

/// Whether 16-bit `x` suits the gathered path.
bool can_gather(const core::Matrix& x);

/// See `Output::is_usual`.
bool has_usual_output(const GemmParams& params, OperandKind kind, Family family);
/// For such an output.
CUtensorMap make_output_map(const GemmParams& params);

}  // namespace nybl::hopper
