#include "hopper/launch/tensor_maps.h"

#include <algorithm>
#include <array>
#include <bit>

#include "hopper/launch/driver.h"

namespace nybl::hopper {

namespace {

/// Sizes run from the dense dimension outwards, and the other two have strides in bytes.
CUtensorMap encode(const void* data, int element_bytes, const std::array<std::int64_t, 3>& sizes,
                   const std::array<std::int64_t, 2>& strides, int box_bytes, int box_lines) {
  const auto all_sizes = std::bit_cast<std::array<cuuint64_t, 3>>(sizes);
  const auto all_strides = std::bit_cast<std::array<cuuint64_t, 2>>(strides);
  const cuuint32_t box[] = {static_cast<cuuint32_t>(box_bytes / element_bytes),
                            static_cast<cuuint32_t>(box_lines), 1};
  const cuuint32_t steps[] = {1, 1, 1};
  CUtensorMap map;
  const CUresult status = driver().cuTensorMapEncodeTiled(
      &map, element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 3,
      const_cast<void*>(data), all_sizes.data(), all_strides.data(), box, steps,
      CU_TENSOR_MAP_INTERLEAVE_NONE,
      box_bytes == kKBlockBytes ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
      CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  check(status, "make a tensor map");
  return map;
}

/// The stride of a dimension of one may be anything, but the driver still checks it.
std::int64_t checked_stride(std::int64_t size, std::int64_t bytes) {
  return size == 1 ? 16 : bytes;
}

}  // namespace

CUtensorMap make_tensor_map(const core::Array& array, LoadPath path, std::int64_t groups,
                            std::int64_t rows, std::int64_t cols, int box_lines, int box_bytes) {
  const int element = core::byte_size(array.dtype);
  const bool k_major = path == LoadPath::k_major;
  const std::int64_t lines = k_major ? rows : cols;
  return encode(array.data, element, {k_major ? cols : rows, lines, groups},
                {checked_stride(lines, (k_major ? array.row_stride : array.col_stride) * element),
                 checked_stride(groups, array.group_stride * element)},
                box_bytes, box_lines);
}

bool can_gather(const core::Matrix& x) {
  return load_path_for(x.values, 1, x.rows, x.cols, 2) == LoadPath::k_major && x.cols % 8 == 0 &&
         x.cols < 1LL << 30 && x.values.row_stride < 1LL << 31;
}

bool has_usual_output(const GemmParams& params, OperandKind kind, Family family) {
  const bool weighs = params.form == EpilogueForm::full && family == Family::linear;
  return params.out.dtype == usual_out(kind) && params.out_rows == nullptr &&
         params.form != EpilogueForm::general && (!weighs || multiplies_f16(kind)) &&
         load_path_for(core::read_only(params.out), 1, params.m, params.n, 2) == LoadPath::k_major;
}

// TMA clips a box only at the edges of its map, so the rows get two dimensions: one as high as a
// box, and one for where that ends. Starting at `kTokenStep - r` of the first then writes r rows.
CUtensorMap make_output_map(const GemmParams& params) {
  const std::int64_t row_bytes = checked_stride(params.m, 2 * params.out.row_stride);
  const auto start = std::bit_cast<std::uintptr_t>(params.out.data) - kTokenStep * row_bytes;
  return encode(std::bit_cast<const void*>(start), 2, {params.n, kTokenStep, params.m + 1LL},
                {row_bytes, row_bytes}, kKBlockBytes, kTokenStep);
}

void find_load_paths(GemmParams& params, OperandKind kind, Family family) {
  const auto path = [&](int which, int groups, int rows) {
    const core::Array& array = params.inputs[which];
    return load_path_for(array, groups, rows, params.k, core::byte_size(array.dtype));
  };
  params.x_path =
      params.x_rows != nullptr ? LoadPath::gathered : path(kX, 1 << params.log_x_terms, params.m);
  if (is_packed(kind)) return;
  params.w_path = path(kW, params.groups, params.n);
  if (family == Family::gated && path(kUp, params.groups, params.n) != params.w_path) {
    params.w_path = LoadPath::non_tma;
  }
}

void map_activations(GemmParams& params, const Plan& plan, bool has_last_map) {
  const bool is_ragged = params.ends.data != nullptr;
  const TileLayout& tile = plan.tile;
  const core::Array& x = params.inputs[kX];
  const int terms = 1 << params.log_x_terms;
  // An MN-major box must start at a multiple of 8, which a group may not.
  if (params.x_path == LoadPath::mn_major && (!tile.loads_transposed_x() || is_ragged)) {
    params.x_path = LoadPath::non_tma;
  }
  if (params.x_path == LoadPath::non_tma || params.x_path == LoadPath::gathered) return;
  const auto map = [&](int box_lines) {
    return make_tensor_map(x, params.x_path, terms, params.m, params.k, box_lines);
  };
  const bool k_major = params.x_path == LoadPath::k_major;
  params.x_box_rows = std::min(tile.token_step, params.m);
  params.maps[kX] = map(k_major ? params.x_box_rows : kSlabRows);
  const bool has_last_box = k_major && !is_ragged && has_last_map && params.m > tile.token_step;
  params.last_x_box_rows =
      has_last_box ? ((params.m - 1) % plan.share(params.m) + 1) % tile.token_step : 0;
  if (params.last_x_box_rows > 0) params.last_x_map = map(params.last_x_box_rows);
}

void map_weights(GemmParams& params, OperandKind kind, const TileLayout& tile) {
  if (kind == OperandKind::mxfp4_plain) {
    params.maps[kW] = make_tensor_map(params.inputs[kW], LoadPath::k_major, params.groups, params.n,
                                      params.k / 2, kSlabRows, kPlainRowBytes);
  }
  if (is_packed(kind)) return;
  if (params.w_path == LoadPath::mn_major && !tile.loads_transposed_w()) {
    params.w_path = LoadPath::non_tma;
  }
  if (params.w_path == LoadPath::non_tma) return;
  for (int i = 0; i < tile.matrices; ++i) {
    params.maps[kW + i] = make_tensor_map(params.inputs[kW + i], params.w_path, params.groups,
                                          params.n, params.k, std::min(tile.features, kSlabRows));
  }
}

}  // namespace nybl::hopper
