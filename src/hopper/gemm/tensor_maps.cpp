#include "hopper/gemm/tensor_maps.h"

#include <cudaTypedefs.h>

#include <algorithm>
#include <string>

#include "hopper/runtime.h"

namespace nybl::hopper {
namespace {

/// Fetched at run time, so that the library loads where there is no driver.
PFN_cuTensorMapEncodeTiled_v12000 tensor_map_encoder() {
  static const auto encoder = [] {
    void* address = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &address, 12000,
                                           cudaEnableDefault),
          "find cuTensorMapEncodeTiled");
    if (address == nullptr) throw Error("the CUDA driver lacks cuTensorMapEncodeTiled");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(address);
  }();
  return encoder;
}

}  // namespace

CUtensorMap make_tensor_map(const core::Array& array, Route route, std::int64_t groups,
                            std::int64_t rows, std::int64_t cols, int box_lines) {
  const int element = core::byte_size(array.dtype);
  const bool k_major = route == Route::k_major;
  const auto size = [](std::int64_t count) { return static_cast<cuuint64_t>(count); };
  const cuuint64_t sizes[] = {size(k_major ? cols : rows), size(k_major ? rows : cols),
                              size(groups)};
  // The stride of a dimension of one may be anything, but the driver still checks it.
  const cuuint64_t strides[] = {
      sizes[1] == 1 ? 16 : size((k_major ? array.row_stride : array.col_stride) * element),
      sizes[2] == 1 ? 16 : size(array.group_stride * element)};
  const cuuint32_t box[] = {static_cast<cuuint32_t>(kChunkBytes / element),
                            static_cast<cuuint32_t>(box_lines), 1};
  const cuuint32_t steps[] = {1, 1, 1};
  CUtensorMap map;
  const CUresult status = tensor_map_encoder()(
      &map, element == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 3,
      const_cast<void*>(array.data), sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
      CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw Error("CUDA failed to make a tensor map: error " + std::to_string(status));
  }
  return map;
}

void find_routes(GemmParams& params, Format format, Family family) {
  const auto route = [&](int which, int groups, int rows) {
    const core::Array& array = params.inputs[which];
    return route_for(array, groups, rows, params.k, core::byte_size(array.dtype));
  };
  params.x_route = route(kX, 1 << params.log_x_terms, params.m);
  if (has_patches(format)) return;
  params.w_route = route(kW, params.groups, params.n);
  if (family == Family::gated && route(kUp, params.groups, params.n) != params.w_route) {
    params.w_route = Route::by_hand;
  }
}

void map_activations(GemmParams& params, const Plan& plan) {
  const bool is_ragged = params.ends.data != nullptr;
  const TileLayout& tile = plan.tile;
  const core::Array& x = params.inputs[kX];
  const int terms = 1 << params.log_x_terms;
  // An MN-major box must start at a multiple of 8, which a group may not.
  if (params.x_route == Route::mn_major && (!tile.loads_transposed_x() || is_ragged)) {
    params.x_route = Route::by_hand;
  }
  if (params.x_route == Route::by_hand) return;
  const auto map = [&](int box_lines) {
    return make_tensor_map(x, params.x_route, terms, params.m, params.k, box_lines);
  };
  const bool k_major = params.x_route == Route::k_major;
  params.x_box_rows = std::min(tile.token_step, params.m);
  params.maps[kX] = map(k_major ? params.x_box_rows : kSlabRows);
  const bool has_last_box = k_major && !is_ragged && params.m > tile.token_step;
  params.last_x_box_rows =
      has_last_box ? ((params.m - 1) % plan.share(params.m) + 1) % tile.token_step : 0;
  if (params.last_x_box_rows > 0) params.maps[kLastX] = map(params.last_x_box_rows);
}

void map_weights(GemmParams& params, const TileLayout& tile) {
  if (params.w_route == Route::mn_major && !tile.loads_transposed_w()) {
    params.w_route = Route::by_hand;
  }
  if (params.w_route == Route::by_hand) return;
  for (int i = 0; i < tile.matrices; ++i) {
    params.maps[kW + i] = make_tensor_map(params.inputs[kW + i], params.w_route, params.groups,
                                          params.n, params.k, std::min(tile.features, kSlabRows));
  }
}

}  // namespace nybl::hopper
