// Packs and unpacks FP8, NVFP4 and INT4.
#include "hopper/convert/convert.h"
#include "hopper/convert/scaled_tiles.cuh"
#include "hopper/ptx/sync.cuh"

namespace nybl::hopper {
namespace {

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / 32;

/// A task is a packed tile, or what follows a matrix's tiles for one row of them.
struct Params {
  core::Matrix w;
  ScaledLayout layout;
  std::byte* storage;
  GroupsInUse groups;
  core::Destination out;

  __host__ __device__ std::int64_t tasks() const {
    return w.groups * layout.grid.down * (layout.grid.across + 1);
  }

  template <class OnTile, class OnRest>
  __device__ __forceinline__ void for_each_task(OnTile on_tile, OnRest on_rest) const {
    for (std::int64_t task = blockIdx.x; task < tasks(); task += gridDim.x) {
      const std::int64_t band = task / (layout.grid.across + 1);
      const std::int64_t col = task - band * (layout.grid.across + 1);
      const std::int64_t group = band / layout.grid.down;
      const std::int64_t row = band - group * layout.grid.down;
      if (!groups.contains(group)) continue;
      std::byte* const matrix = storage + group * layout.bytes();
      const core::Index corner{group, row * kPackedSide, col * kPackedSide};
      if (col < layout.grid.across) {
        on_tile(matrix + layout.tile(row, col), TileThread{corner, static_cast<int>(threadIdx.x)});
      } else {
        on_rest(matrix, corner);
      }
    }
  }

  /// The rows of tiles share out the bytes of the kept scales, padding and all.
  template <class Visit>
  __device__ __forceinline__ void for_each_kept(core::Index corner, Visit visit) const {
    const std::int64_t used = layout.kept_down * layout.kept_across * layout.kept_bytes;
    for (std::int64_t i = corner.row / kPackedSide * kThreads + threadIdx.x;
         i < layout.bytes() - layout.kept(); i += layout.grid.down * kThreads) {
      visit(i, i < used);
    }
  }
};

template <class Packing>
__device__ void put_row_factors(float* factors, const core::Matrix& w, core::Index corner) {
  const int lane = threadIdx.x % 32;
  for (int i = threadIdx.x / 32; i < kPackedSide; i += kWarps) {
    const core::Index row = clamped(w, {corner.group, corner.row + i, 0});
    bool found = false;
    for (std::int64_t col = lane * core::kScaledRun; col < w.cols; col += 32 * core::kScaledRun) {
      found |= has_nan<Packing>(w, {row.group, row.row, col});
    }
    found = __any_sync(ptx::kAllLanes, found);
    if (lane == 0) {
      factors[corner.row + i] =
          found ? core::float_of(core::kNanBits) : Packing::row_factor(w, row);
    }
  }
}

template <class Packing>
__global__ void __launch_bounds__(kThreads, 4) pack_kernel(const __grid_constant__ Params params) {
  ptx::begin_small_kernel(params);
  const ScaledLayout& layout = params.layout;
  params.for_each_task(
      [&](std::byte* tile, TileThread place) { pack_share<Packing>(tile, params.w, place); },
      [&](std::byte* matrix, core::Index corner) {
        if constexpr (requires { &Packing::row_factor; }) {
          put_row_factors<Packing>(reinterpret_cast<float*>(matrix + layout.factors()), params.w,
                                   corner);
        }
        params.for_each_kept(corner, [&](std::int64_t i, bool is_used) {
          matrix[layout.kept() + i] =
              is_used ? *kept_byte(params.w, layout, corner.group, i) : std::byte{};
        });
      });
}

template <class Packing>
__global__ void __launch_bounds__(kThreads, 4)
    unpack_kernel(const __grid_constant__ Params params) {
  ptx::begin_small_kernel(params);
  const ScaledLayout& layout = params.layout;
  params.for_each_task(
      [&](const std::byte* tile, TileThread place) {
        unpack_share<Packing>(tile, params.w, place, params.out);
      },
      [&](const std::byte* matrix, core::Index corner) {
        params.for_each_kept(corner, [&](std::int64_t i, bool is_used) {
          if (is_used) *kept_byte(params.out, layout, corner.group, i) = matrix[layout.kept() + i];
        });
      });
}

}  // namespace

void pack_scaled(const core::Matrix& w, void* storage, GroupsInUse groups,
                 const Launcher& launcher) {
  if (w.is_empty()) return;  // A product over no K reads no factor, and there may be no scale.
  const Params params{w, ScaledLayout(w), static_cast<std::byte*>(storage), groups, {}};
  with_packing(w.format, [&]<class Packing>(Packing) {
    launcher.launch_tasks("pack", pack_kernel<Packing>, params.tasks(), kThreads, params);
  });
}

void unpack_scaled(const core::Matrix& packed, const core::Destination& out,
                   const Launcher& launcher) {
  auto* const storage = static_cast<std::byte*>(const_cast<void*>(packed.values.data));
  const Params params{packed, ScaledLayout(packed), storage, {}, out};
  with_packing(packed.format, [&]<class Packing>(Packing) {
    launcher.launch_tasks("unpack", unpack_kernel<Packing>, params.tasks(), kThreads, params);
  });
}

}  // namespace nybl::hopper
