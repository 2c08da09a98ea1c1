#pragma once

#include <cstdint>

#include "hopper/ptx/scan.cuh"

namespace nybl::hopper {

/// Finds the group that holds a tile, for tiles in rising order. A warp keeps 32 groups in view,
/// one to a lane, so there is no table to build and an empty group costs nothing.
class GroupCursor {
 public:
  /// Brings the next 32 groups into view. `tiles_of` gives the tile count of a lane's group.
  template <class TilesOf>
  __device__ __forceinline__ void advance(int lane, TilesOf tiles_of) {
    first_group_ += 32;
    const std::uint32_t tiles = tiles_of(first_group_ + lane);
    end_ = seen_ + warp_scan(tiles, lane);
    begin_ = end_ - tiles;
    seen_ = __shfl_sync(ptx::kAllLanes, end_, 31);
  }

  /// Puts the groups in view in falling order of a small `key`.
  __device__ __forceinline__ void sort(int lane, int key) {
    const std::uint32_t tiles = end_ - begin_;
    std::uint32_t placed = __reduce_min_sync(ptx::kAllLanes, begin_);
    if (tiles == 0) key = -1;
#pragma unroll 1
    for (int top; (top = __reduce_max_sync(ptx::kAllLanes, key)) >= 0;) {
      const std::uint32_t end = placed + warp_scan(key == top ? tiles : 0, lane);
      placed = __shfl_sync(ptx::kAllLanes, end, 31);
      if (key != top) continue;
      begin_ = end - tiles;
      end_ = end;
      key = -1;
    }
  }

  __device__ bool has_seen_all(int groups) const { return first_group_ + 32 >= groups; }
  __device__ std::uint32_t tiles_seen() const { return seen_; }
  __device__ int first_group() const { return first_group_; }

  /// The lane whose group holds `tile`, which must be in view.
  __device__ int lane_of(std::uint32_t tile) const {
    return __ffs(__ballot_sync(ptx::kAllLanes, begin_ <= tile && tile < end_)) - 1;
  }

  /// The lanes whose groups have no tile from `tile` on.
  __device__ std::uint32_t lanes_before(std::uint32_t tile) const {
    return __ballot_sync(ptx::kAllLanes, end_ <= tile);
  }

  __device__ std::uint32_t first_tile(int lane) const {
    return __shfl_sync(ptx::kAllLanes, begin_, lane);
  }

 private:
  int first_group_ = -32;
  std::uint32_t begin_ = 0;
  std::uint32_t end_ = 0;
  std::uint32_t seen_ = 0;
};

}  // namespace nybl::hopper
