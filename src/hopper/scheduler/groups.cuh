// The scheduler for one GEMM, or for ragged groups of rows that share N and K.
#pragma once

#include "hopper/mainloop/work.cuh"
#include "hopper/ptx/copy.cuh"
#include "hopper/scheduler/group_cursor.cuh"
#include "hopper/scheduler/pairs.cuh"

namespace nybl::hopper {

template <class Tile>
class GroupScheduler {
 public:
  struct SharedStorage {};

  static __device__ Output output(const GemmParams& params, const Work&) {
    return {params.out, 1, 0};
  }

  __device__ __forceinline__ GroupScheduler(const GemmParams& params, SharedStorage&,
                                            ThreadCoord coord)
      : params_(params),
        lane_(coord.lane),
        splits_(count_tiles(coord), params.k_blocks, Tile::kKBlocks, params.split,
                worker_index(params), worker_count(params)) {}

  __device__ __forceinline__ bool next(Work& work) {
    KSplit split;
    int group = 0;
    int first_row = 0;
    int end_row = params_.m;
    if (!splits_.next(split)) {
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
      group = __shfl_sync(ptx::kAllLanes, group_, lane);
      first_row = __shfl_sync(ptx::kAllLanes, first_row_, lane);
      end_row = __shfl_sync(ptx::kAllLanes, end_row_, lane);
    }
    work = {grid(end_row - first_row).bounds(split.tile, Tile::kWidthStep),
            group,
            split.first_k_block,
            split.k_blocks,
            split.fixup,
            k_blocks_to_come() == 0 && !params_.zero_tail,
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

  __device__ TileGrid grid(int rows) const {
    return TileGrid(rows, params_.n, Tile::kTokens, Tile::kFeatures, cluster_place<Tile>(params_));
  }

  __device__ int load_end(int group) const {
    const auto* ends = static_cast<const int*>(params_.ends.data);
    return group < params_.groups ? __ldcg(ends + group * params_.ends.col_stride) : 0;
  }

  /// Moves on by 32 groups. Ends are clamped to rise, and to stay within the rows.
  __device__ __forceinline__ void advance() {
    const int previous = __shfl_sync(ptx::kAllLanes, end_row_, 31);
    end_row_ = warp_scan(min(max(coming_ends_.x, previous), params_.m), lane_,
                         [](int a, int b) { return max(a, b); });
    const int below = __shfl_up_sync(ptx::kAllLanes, end_row_, 1);
    first_row_ = lane_ == 0 ? previous : below;
    cursor_.advance(lane_, [&](int) { return grid(end_row_ - first_row_).count(); });
    group_ = cursor_.first_group() + lane_;
    // Tiles of one width take one time, so the workers stay level.
    if constexpr (Tile::kEvensWaves) cursor_.sort(lane_, grid(end_row_ - first_row_).share(16));
    coming_ends_ = {coming_ends_.y, coming_ends_.z, coming_ends_.w, load_end(group_ + 128)};
  }

  __device__ __forceinline__ std::uint32_t count_tiles(ThreadCoord coord) {
    if (!is_ragged()) return grid(params_.m).count();
    if (Tile::kServesLayers && params_.unsorted.tokens > 0) {
      // Under `weigh_input` each block needs the weights at once, so each writes the same values.
      const bool writes = coord.warp == 0 && (blockIdx.x == 0 || params_.row_weights != nullptr);
      group_ = group_of_pair(params_, lane_, writes);
      first_row_ = lane_ * params_.unsorted.tokens;
      end_row_ = first_row_ + params_.unsorted.tokens;
      cursor_.start(lane_, group_ >= 0, grid(1).count());
      return cursor_.tiles_seen();
    }
    const int4 first_ends = {load_end(lane_), load_end(32 + lane_), load_end(64 + lane_),
                             load_end(96 + lane_)};
    coming_ends_ = first_ends;
    bool was_clamped = false;
#pragma unroll 1
    while (!cursor_.has_seen_all(params_.groups)) {
      const int given = coming_ends_.x;
      advance();
      was_clamped |= given != end_row_ && group_ < params_.groups;
    }
    if (__any_sync(ptx::kAllLanes, was_clamped)) {
      last_end_ = kBadEnds;
      return 0;
    }
    const std::uint32_t tiles = cursor_.tiles_seen();
    last_end_ = __shfl_sync(ptx::kAllLanes, end_row_, 31);
    if (params_.groups > 32) {
      cursor_ = {};
      coming_ends_ = first_ends;
      end_row_ = 0;
    }
    return tiles;
  }

  const GemmParams& params_;
  int lane_;
  GroupCursor cursor_;
  int4 coming_ends_{};  ///< Fetched ahead, since each trip to L2 would delay a load.
  int group_ = 0;       ///< This lane's.
  int first_row_ = 0;
  int end_row_ = 0;
  int last_end_ = params_.m;
  std::uint32_t tail_tile_ = worker_index(params_);
  SplitSchedule splits_;
};

}  // namespace nybl::hopper
