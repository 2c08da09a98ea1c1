#include "hopper/gemm/launch.h"

#include <cudaTypedefs.h>

#include <algorithm>
#include <string>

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

template <Format kFormat>
const void* kernel_of(Family family, int tile_index) {
  if constexpr (kFormat == Format::bf16 || kFormat == Format::f16) {
    if (family == Family::list) return gemm_kernel<kFormat, Family::list>(tile_index);
  }
  if constexpr (kFormat != Format::int8 && kFormat != Format::fp8) {
    if (family == Family::gated) return gemm_kernel<kFormat, Family::gated>(tile_index);
  }
  return gemm_kernel<kFormat, Family::linear>(tile_index);
}

const void* kernel_of(Format format, Family family, int tile_index) {
  switch (format) {
    case Format::bf16:
      return kernel_of<Format::bf16>(family, tile_index);
    case Format::f16:
      return kernel_of<Format::f16>(family, tile_index);
    case Format::mxfp4:
      return kernel_of<Format::mxfp4>(family, tile_index);
    case Format::int8:
      return kernel_of<Format::int8>(family, tile_index);
    case Format::fp8:
      return kernel_of<Format::fp8>(family, tile_index);
    default:
      return kernel_of<Format::w4a8>(family, tile_index);
  }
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

void launch_gemm(GemmParams& params, Format format, Family family, const Plan& plan,
                 const Launcher& launcher) {
  const void* kernel = kernel_of(format, family, plan.tile_index);
  const int cluster = plan.cluster.m * plan.cluster.n;
  params.log_cluster_m = plan.cluster.m / 2;
  params.log_cluster_n = plan.cluster.n / 2;
  params.split = plan.split;
  params.streams_weights = plan.streams_weights;
  params.stages = plan.stages;
  params.stage_tokens = plan.stage_tokens;

  int workers = std::max(std::min(plan.blocks, kMaxSms * plan.blocks_per_sm) / cluster, 1);
  Launcher::Shape shape{static_cast<unsigned>(workers * cluster),
                        static_cast<unsigned>(plan.tile.threads), plan.shared_bytes, cluster};
  if (cluster > 1) workers = std::min(workers, launcher.resident_clusters(kernel, shape));
  // A split needs a worker for each piece, even on a slice of a GPU that cannot run them at once.
  shape.blocks = std::max(workers, plan.split.pieces) * cluster;
  launcher.launch(kernel, shape, &params);
}

}  // namespace nybl::hopper
