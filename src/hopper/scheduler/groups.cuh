// The scheduler for one GEMM, or for ragged groups of rows that share N and K.
#pragma once

#include "hopper/mainloop/work.cuh"
#include "hopper/ptx/copy.cuh"
#include "hopper/scheduler/group_cursor.cuh"
#include "hopper/scheduler/head_start.cuh"

namespace nybl::hopper {

template <class Tile>
class GroupScheduler {
 public:
  struct SharedStorage {
    std::uint32_t earlier_claims;
  };

  static __device__ Output output(const GemmParams& params, const Work&) {
    return {params.out,     1, 0, params.has_usual_output, params.maps + Tile::kOutMap,
            params.out_rows};
  }

  __device__ __forceinline__ GroupScheduler(const GemmParams& params, SharedStorage& shared,
                                            ThreadCoord coord)
      : params_(params),
        shared_(shared),
        warp_(coord.warp),
        lane_(coord.lane),
        splits_(count_tiles(), params.k_blocks, Tile::kKBlocks, params.split,
                claims() ? blockIdx.x : worker_index(params), worker_count(params)) {
    if (Tile::kMayGather && params.gives_head_start && blockIdx.x == gridDim.x - 1) announce();
  }

  __device__ __forceinline__ bool next(Work& work) {
    KSplit split;
    int group = 0;
    int first_row = 0;
    int end_row = params_.m;
    if (claims() && splits_.is_past_first_wave()) splits_.take_claim(claim());
    if (!splits_.next(split, Tile::kEvensWaves && is_ragged() && !claims())) {
      // Rows past the last group are a GEMM over no K.
      split = {tail_tile_, 0, 0, {}};
      tail_tile_ += worker_count(params_);
      group = last_end_ == kBadEnds ? kFaultyGroups : kNoGroup;
      first_row = max(last_end_, 0);
      if (!params_.zero_tail || split.tile >= grid(end_row - first_row).count()) return false;
    } else if (is_ragged()) {
#pragma unroll 1
      while (split.tile >= cursor_.tiles_seen()) advance();
      const int lane = cursor_.lane_of(split.tile);
      split.tile -= cursor_.first_tile(lane);
      group = cursor_.first_group() + lane;
      first_row = __shfl_sync(ptx::kAllLanes, first_row_, lane);
      end_row = __shfl_sync(ptx::kAllLanes, end_row_, lane);
    }
    work = {grid(end_row - first_row).bounds(split.tile, Tile::kWidthStep),
            group,
            split.first_k_block,
            split.k_blocks,
            split.fixup,
            k_blocks_to_come() == 0 && !params_.zero_tail && !claims(),
            params_.x_path,
            params_.w_path};
    work.bounds.token += first_row;
    return true;
  }

  __device__ int k_blocks_to_come() const { return splits_.k_blocks_to_come(); }

  __device__ Input input(int which) const {
    return {&params_.maps[which], params_.inputs[which], params_.k};
  }

  /// The group to read weights from.
  static __device__ int weight_group(const Work& work) { return work.group; }

 private:
  static constexpr int kBadEnds = -1;

  __device__ bool is_ragged() const { return params_.ends.data != nullptr; }

  /// The first blocks to launch then have the first tiles, for which a head start is likeliest.
  __device__ bool claims() const { return Tile::kMayClaim && params_.split.claims; }

  /// Gives all of the producer's warps the number of claims before this one.
  __device__ __forceinline__ std::uint32_t claim() {
    ptx::bar_sync_warpgroup(Tile::kConsumers);
    if (warp_ == 1 && lane_ == 0) shared_.earlier_claims = atomicAdd(&params_.progress->claims, 1);
    __syncwarp();
    ptx::bar_sync_warpgroup(Tile::kConsumers);
    return ptx::uniform(shared_.earlier_claims);
  }

  /// By the block with the first wave's last tile, which has to look this far anyway.
  __device__ __forceinline__ void announce() {
#pragma unroll 1
    while (gridDim.x > cursor_.tiles_seen() && !cursor_.has_seen_all(params_.groups)) advance();
    const std::uint32_t groups = cursor_.lanes_before(gridDim.x);
    if (warp_ > 0) return;
    HeadStart::announce(*params_.progress, gridDim.x * 4 * Tile::kConsumers, cursor_.first_group(),
                        groups);
  }

  __device__ TileGrid grid(int rows) const {
    return TileGrid(rows, params_.n, Tile::kTokens, Tile::kFeatures, cluster_place<Tile>(params_));
  }

  /// Groups past the last are empty.
  __device__ int load_end(int group) const {
    const auto* ends = static_cast<const int*>(params_.ends.data);
    return __ldcg(ends + min(group, params_.groups - 1) * params_.ends.col_stride);
  }

  /// Given each lane's end, and the last end before these 32 groups.
  __device__ int begin_of(int end, int previous) const {
    const int below = __shfl_up_sync(ptx::kAllLanes, end, 1);
    return lane_ == 0 ? previous : below;
  }

  /// Moves on by 32 groups.
  __device__ __forceinline__ void advance() {
    first_row_ = begin_of(coming_ends_, __shfl_sync(ptx::kAllLanes, end_row_, 31));
    end_row_ = coming_ends_;
    cursor_.advance(lane_, [&](int) { return grid(end_row_ - first_row_).count(); });
    // Tiles of one width take one time, so the workers stay level. Claims need that only at the
    // end, and until then narrow tiles keep DRAM busy beside wide ones.
    if (Tile::kEvensWaves && (!claims() || cursor_.has_seen_all(params_.groups)))
      cursor_.sort(lane_, grid(end_row_ - first_row_).share(16));
    coming_ends_ = load_end(cursor_.first_group() + 32 + lane_);
  }

  /// It also checks the ends. Several loads are under way at once, and no sum runs across lanes.
  __device__ __forceinline__ std::uint32_t count_tiles() {
    constexpr int kAhead = 8;
    if (!is_ragged()) return grid(params_.m).count();
    std::uint32_t tiles = 0;
    bool is_bad = false;
    last_end_ = 0;
#pragma unroll 1
    for (int first = 0; first < params_.groups; first += 32 * kAhead) {
      int ends[kAhead];
#pragma unroll
      for (int i = 0; i < kAhead; ++i) ends[i] = load_end(first + 32 * i + lane_);
      if (first == 0) coming_ends_ = ends[0];
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const int begin = begin_of(ends[i], last_end_);
        is_bad |= ends[i] < begin;
        tiles += grid(static_cast<std::uint32_t>(ends[i]) - begin).count();
        last_end_ = __shfl_sync(ptx::kAllLanes, ends[i], 31);
      }
    }
    if (__any_sync(ptx::kAllLanes, is_bad) || last_end_ > params_.m) last_end_ = kBadEnds;
    return last_end_ == kBadEnds ? 0 : __reduce_add_sync(ptx::kAllLanes, tiles);
  }

  const GemmParams& params_;
  SharedStorage& shared_;
  int warp_;
  int lane_;
  GroupCursor cursor_;
  int coming_ends_ = 0;  ///< Fetched ahead, since each trip to L2 would delay a load.
  int first_row_ = 0;    ///< Of this lane's group.
  int end_row_ = 0;
  int last_end_ = params_.m;
  std::uint32_t tail_tile_ = worker_index(params_);
  SplitSchedule splits_;
};

}  // namespace nybl::hopper
