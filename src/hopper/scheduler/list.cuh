// The scheduler for a list of problems with their own sizes and pointers. The host cannot make a
// tensor map for each, so a block rewrites its own whenever it moves to another problem.
#pragma once

#include "hopper/mainloop/work.cuh"
#include "hopper/ptx/element.cuh"
#include "hopper/scheduler/group_cursor.cuh"

namespace nybl::hopper {

template <class Tile>
class ListScheduler {
 public:
  struct SharedStorage {
    alignas(128) CUtensorMap maps[2];
  };

  static __device__ Output output(const GemmParams& params, const Work& work) {
    const DeviceListProblem& problem = params.list.problems[work.group];
    const core::MutableArray out{problem.out, params.out.dtype, 0, problem.out_strides[0],
                                 problem.out_strides[1]};
    return {out, problem.alpha, problem.beta,
            out.dtype == Tile::kUsualOut && problem.beta == 0 && has_vector_rows(out, 2)};
  }

  __device__ __forceinline__ ListScheduler(const GemmParams& params, SharedStorage& shared,
                                           ThreadCoord coord)
      : params_(params), shared_(shared), coord_(coord), tile_(worker_index(params)) {}

  __device__ __forceinline__ bool next(Work& work) {
    while (tile_ >= cursor_.tiles_seen()) {
      if (cursor_.has_seen_all(params_.groups)) return false;
      cursor_.advance(coord_.lane,
                      [&](int index) { return index < params_.groups ? grid(index).count() : 0; });
    }
    const int lane = cursor_.lane_of(tile_);
    const int index = cursor_.first_group() + lane;
    if (index != current_) move_to(index);
    work = {grid(index).bounds(tile_ - cursor_.first_tile(lane), Tile::kTokenStep),
            index,
            0,
            static_cast<int>(core::ceil_div(static_cast<unsigned>(problem().k), 64U)),
            {},
            false,
            paths_[kX],
            paths_[kW]};
    tile_ += worker_count(params_);
    return true;
  }

  /// Unknown, so taken to be many.
  static __device__ int k_blocks_to_come() { return 1 << 10; }

  __device__ Input input(int which) const { return {map(which), array(which), problem().k}; }

  static __device__ int weight_group(const Work&) { return 0; }

 private:
  static_assert(kMaxStages + 1 < kListMapSlots, "a slot's loads must end before its reuse");

  __device__ const DeviceListProblem& problem() const { return params_.list.problems[current_]; }

  __device__ TileGrid grid(int index) const {
    const DeviceListProblem& problem = params_.list.problems[index];
    return TileGrid(problem.m, problem.n, Tile::kTokens, Tile::kFeatures,
                    cluster_place<Tile>(params_));
  }

  __device__ core::Array array(int which) const {
    const std::int64_t* strides = which == kX ? problem().x_strides : problem().w_strides;
    return {which == kX ? problem().x : problem().w, DType::bf16, 0, strides[0], strides[1]};
  }

  __device__ CUtensorMap* map(int which) const {
    return params_.list.maps + (blockIdx.x * kListMapSlots + slot_) * 2 + which;
  }

  __device__ __forceinline__ void move_to(int index) {
    current_ = index;
    slot_ = (slot_ + 1) % kListMapSlots;
    paths_[kX] = load_path_for(array(kX), 1, problem().m, problem().k, 2);
    paths_[kW] = load_path_for(array(kW), 1, problem().n, problem().k, 2);
    // One warp writes each map, and all warps use both.
    const LoadPath path = coord_.warp == kX ? paths_[kX] : paths_[kW];
    if (coord_.warp <= kW && path != LoadPath::non_tma && problem().k > 0)
      update_map(coord_.warp, path);
    ptx::bar_sync_warpgroup(coord_.warpgroup);
    for (int which : {kX, kW}) {
      cuda::ptx::fence_proxy_tensormap_generic(cuda::ptx::sem_acquire, cuda::ptx::scope_gpu,
                                               map(which), cuda::ptx::n32_t<128>{});
    }
  }

  /// Starts from the host's map, which has the type and the swizzle.
  __device__ __forceinline__ void update_map(int which, LoadPath path) {
    using namespace cuda::ptx;
    const bool in_shared = params_.list.update == TensormapUpdate::smem;
    CUtensorMap* draft = in_shared ? &shared_.maps[which] : map(which);
    reinterpret_cast<int*>(draft)[coord_.lane] =
        reinterpret_cast<const int*>(&params_.maps[which])[coord_.lane];
    __syncwarp();
    if (in_shared) {
      if (coord_.lane == 0) rewrite(space_shared, draft, which, path);
      __syncwarp();
      tensormap_cp_fenceproxy(sem_release, scope_gpu, map(which), draft, n32_t<128>{});
    } else {
      if (coord_.lane == 0) rewrite(space_global, draft, which, path);
      __syncwarp();
      fence_proxy_tensormap_generic(sem_release, scope_gpu);
    }
  }

  template <class Space>
  __device__ __forceinline__ void rewrite(Space space, void* draft, int which,
                                          LoadPath path) const {
    using namespace cuda::ptx;
    const core::Array source = array(which);
    const int rows = which == kX ? problem().m : problem().n;
    const bool k_major = path == LoadPath::k_major;
    const int lines = k_major ? rows : problem().k;
    const std::int64_t stride = lines == 1 ? 8 : k_major ? source.row_stride : source.col_stride;
    tensormap_replace_global_address(space, draft, reinterpret_cast<std::uint64_t>(source.data));
    tensormap_replace_global_dim(space, draft, n32_t<0>{}, k_major ? problem().k : rows);
    tensormap_replace_global_dim(space, draft, n32_t<1>{}, lines);
    tensormap_replace_global_stride(space, draft, n32_t<0>{}, stride * 2);
    tensormap_replace_box_dim(space, draft, n32_t<1>{},
                              k_major && which == kX ? Tile::kTokenStep : kSlabRows);
  }

  const GemmParams& params_;
  SharedStorage& shared_;
  ThreadCoord coord_;
  std::uint32_t tile_;
  GroupCursor cursor_;
  int current_ = -1;
  int slot_ = 0;
  LoadPath paths_[2] = {};
};

}  // namespace nybl::hopper
