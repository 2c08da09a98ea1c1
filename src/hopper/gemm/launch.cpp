#include "hopper/gemm/launch.h"

#include <algorithm>

namespace nybl::hopper {
namespace {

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

  if (plan.split.in_cluster) {
    params.finished_tokens =
        core::round_up(core::ceil_div(plan.share(params.m), plan.split.pieces), 8);
    return launcher.launch(
        kernel,
        {static_cast<unsigned>(plan.blocks), static_cast<unsigned>(plan.tile.threads),
         plan.shared_bytes, plan.split.pieces},
        &params);
  }
  int workers = std::max(std::min(plan.blocks, kMaxSms * plan.blocks_per_sm) / cluster, 1);
  Launcher::Shape shape{static_cast<unsigned>(workers * cluster),
                        static_cast<unsigned>(plan.tile.threads), plan.shared_bytes, cluster};
  if (cluster > 1) workers = std::min(workers, launcher.resident_clusters(kernel, shape));
  // A split needs a worker for each piece, even on a slice of a GPU that cannot run them at once.
  shape.blocks = std::max(workers, plan.split.pieces) * cluster;
  launcher.launch(kernel, shape, &params);
}

}  // namespace nybl::hopper
