#include "hopper/launch/tensor_maps.h"

#include <algorithm>

#include "hopper/launch/driver.h"

namespace nybl::hopper {

CUtensorMap make_tensor_map(const core::Array& array, LoadPath path, std::int64_t groups,
                            std::int64_t rows, std::int64_t cols, int box_lines) {
  const int element = core::byte_size(array.dtype);
  const bool k_major = path == LoadPath::k_major;
  const auto size = [](std::int64_t count) { return static_cast<cuuint64_t>(count); };
  const cuuint64_t sizes[] = {size(k_major ? cols : rows), size(k_major ? rows : cols),
                              size(groups)};
  // The stride of a dimension of one may be anything, but the driver still checks it.
  const cuuint64_t strides[] = {
      sizes[1] == 1 ? 16 : size((k_major ? array.row_stride : array.col_stride) * element),
      sizes[2] == 1 ? 16 : size(array.group_stride * element)};
  const cuuint32_t box[] = {static_cast<cuuint32_t>(kKBlockBytes / element),
                            static_cast<cuuint32_t>(box_lines), 1};
  const cuuint32_t steps[] = {1, 1, 1};
  CUtensorMap map;
  const CUresult status = driver().cuTensorMapEncodeTiled(
      &map, element == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 3,
      const_cast<void*>(array.data), sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
      CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  check(status, "make a tensor map");
  return map;
}

bool can_gather(const core::Matrix& x) {
  return load_path_for(x.values, 1, x.rows, x.cols, 2) == LoadPath::k_major && x.cols % 8 == 0 &&
         x.cols < 1LL << 30 && (x.rows - 1) * x.values.row_stride / 8 < 1LL << 32;
}

void map_output(GemmParams& params) {
  const core::Array out = core::read_only(params.out);
  params.stores_by_tma = out.dtype != DType::f32 && params.out_rows == nullptr &&
                         load_path_for(out, 1, params.m, params.n, 2) == LoadPath::k_major;
  if (!params.stores_by_tma) return;
  params.out_map = make_tensor_map(out, LoadPath::k_major, 1, params.m, params.n, kTokenStep);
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

void map_activations(GemmParams& params, const Plan& plan) {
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
  const bool has_last_box =
      k_major && !is_ragged && !params.stores_by_tma && params.m > tile.token_step;
  params.last_x_box_rows =
      has_last_box ? ((params.m - 1) % plan.share(params.m) + 1) % tile.token_step : 0;
  if (params.last_x_box_rows > 0) params.last_x_map = map(params.last_x_box_rows);
}

void map_weights(GemmParams& params, const TileLayout& tile) {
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
