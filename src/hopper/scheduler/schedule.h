// Which tile, and which part of its K, each worker does next. A worker is a cluster of blocks.
// This is plain arithmetic, so the host tests it.
#pragma once

#include <cstdint>

#include "core/arithmetic.h"

namespace nybl::hopper {

/// A Config's splits of K fall on multiples of this many k-blocks, so that no tile changes them.
inline constexpr int kSplitKBlocks = 4;

/// Split-K cuts every tile alike. Stream-K cuts only the tiles of the last, incomplete wave.
struct SplitPolicy {
  /// Above 1, every tile's K has this many splits,
  int splits = 1;
  /// at multiples of this many k-blocks, a power of two,
  std::int8_t step = kSplitKBlocks;
  /// and perhaps each tile has a cluster to itself, which needs no fix-up.
  bool in_cluster = false;
  /// With no splits, a block may claim each tile when it is ready for one, and not be dealt them.
  bool claims = false;
  /// Otherwise stream-K gives a tile at most this many splits,
  int stream_k_splits = 1;
  /// if the last wave has fewer tiles than this,
  int stream_k_tiles = 0;
  /// and if that saves more than this many stages.
  int stream_k_cost = 0;
};

/// What a worker does with its accumulators at the end of a split. A tile's first split adds the
/// partial sums of the others, which are with the workers right after it. A worker has one slot
/// for them and hands it on at most once, so it never waits but for those workers.
class Fixup {
 public:
  Fixup() = default;

  /// For split `index` of a tile whose `count` splits are with as many workers.
  static NYBL_HOST_DEVICE Fixup parallel(int index, int count) {
    return Fixup(index == 0 ? count - 1 : kLeaves);
  }

  /// For a worker that has all splits. It adds them in the same order, and so gets the same bits.
  static NYBL_HOST_DEVICE Fixup serial(int index, int count) {
    return Fixup(kSerial | (index > 0 ? 1 : 0) | (index + 1 < count ? kLeaves : 0));
  }

  /// How many partial sums it adds first,
  NYBL_HOST_DEVICE int partials() const { return bits_ % kLeaves; }
  /// and whether it then fills its slot, and does not store.
  NYBL_HOST_DEVICE bool leaves_partial() const { return (bits_ & kLeaves) != 0; }
  NYBL_HOST_DEVICE bool is_serial() const { return bits_ >= kSerial; }

  bool operator==(const Fixup&) const = default;

 private:
  // Not bit-fields, which the compiler takes apart and joins again for every work.
  static constexpr unsigned kLeaves = 64, kSerial = 128;

  NYBL_HOST_DEVICE explicit Fixup(unsigned bits) : bits_(bits) {}

  std::uint8_t bits_ = 0;
};

struct KSplit {
  std::uint32_t tile;
  int first_k_block;
  int k_blocks;
  Fixup fixup;
};

class SplitSchedule {
 public:
  NYBL_HOST_DEVICE SplitSchedule(std::uint32_t tiles, int k_blocks, int stage_k_blocks,
                                 const SplitPolicy& policy, std::uint32_t worker,
                                 std::uint32_t workers)
      : k_blocks_(k_blocks),
        stage_k_blocks_(stage_k_blocks),
        splits_(policy.splits),
        worker_(worker),
        workers_(workers),
        regular_{worker, 0, k_blocks, {}},
        regular_end_(tiles) {
    if (policy.splits > 1) {
      plan_split_k(tiles, policy);
    } else if (policy.stream_k_splits > 1 && k_blocks > 0) {
      plan_stream_k(tiles, policy);
    }
  }

  /// About how many k-blocks the splits to come have: none only if there are no more splits.
  NYBL_HOST_DEVICE int k_blocks_to_come() const {
    const int tail = position_ < span_end_ ? static_cast<int>(span_end_ - position_) : 0;
    return tail * stage_k_blocks_ + (regular_.tile < regular_end_ ? regular_.k_blocks + 1 : 0);
  }

  NYBL_HOST_DEVICE bool is_past_first_wave() const { return regular_.tile >= workers_; }

  /// Under `SplitPolicy::claims`, before each `next` from then on: how many claims came before.
  NYBL_HOST_DEVICE void take_claim(std::uint32_t earlier) { regular_.tile = workers_ + earlier; }

  /// Where tiles are sorted by cost, every other wave is dealt backwards, so that no worker has the
  /// dearest of each.
  NYBL_HOST_DEVICE bool next(KSplit& split, bool is_sorted = false) {
    if (regular_.tile < regular_end_) {
      split = regular_;
      const bool turns = is_sorted && splits_ == 1;
      regular_.tile += turns ? 2 * (workers_ - split.tile % workers_) - 1 : workers_;
      if (split.fixup.is_serial()) [[unlikely]] {
        if (split.fixup.leaves_partial()) regular_.tile = split.tile;
        serial_ = split.fixup.leaves_partial() ? serial_ + 1 : 0;
        take_split(serial_, Fixup::serial(serial_, splits_));
      }
      return true;
    }
    if (position_ >= span_end_) return false;
    // Stream-K's tiles lie end to end, `pitch_` stages each, and each worker takes a span.
    const std::uint32_t tile = position_ / pitch_;
    const std::uint32_t tile_start = tile * pitch_;
    const int first = static_cast<int>(position_ - tile_start) * stage_k_blocks_;
    position_ = smaller(span_end_, tile_start + pitch_);
    const int last = smaller(static_cast<int>(position_ - tile_start) * stage_k_blocks_, k_blocks_);
    const auto last_worker = (tile_start + pitch_ - 1) / span_;
    split = {regular_end_ + tile, first, last - first,
             Fixup::parallel(first, static_cast<int>(last_worker - worker_) + 1)};
    return true;
  }

 private:
  template <class T>
  static NYBL_HOST_DEVICE T smaller(T a, T b) {
    return a < b ? a : b;
  }

  NYBL_HOST_DEVICE void take_split(int index, Fixup fixup) {
    const int first = smaller(index * static_cast<int>(span_), k_blocks_);
    regular_ = {regular_.tile, first, smaller(static_cast<int>(span_), k_blocks_ - first), fixup};
  }

  /// Each split gets a worker if there are that many. Otherwise the tiles alone keep them busy.
  NYBL_HOST_DEVICE void plan_split_k(std::uint32_t tiles, const SplitPolicy& policy) {
    span_ = (core::ceil_div(k_blocks_, splits_) + policy.step - 1) & -policy.step;
    if (std::uint64_t{tiles} * splits_ > workers_) return take_split(0, Fixup::serial(0, splits_));
    regular_.tile = worker_ / splits_;
    const int index = static_cast<int>(worker_ - regular_.tile * splits_);
    take_split(index, policy.in_cluster ? Fixup{} : Fixup::parallel(index, splits_));
  }

  NYBL_HOST_DEVICE void plan_stream_k(std::uint32_t tiles, const SplitPolicy& policy) {
    const std::uint32_t left = tiles % workers_;
    if (left == 0 || static_cast<int>(left) >= policy.stream_k_tiles) return;

    // A whole number of workers a tile needs fewer partial sums, so it wins unless many would idle.
    const std::uint32_t stages = core::ceil_div(k_blocks_, stage_k_blocks_);
    const std::uint32_t whole = smaller<std::uint32_t>(workers_ / left, policy.stream_k_splits);
    const bool aligned =
        static_cast<int>(whole) == policy.stream_k_splits || 8 * whole * left >= 7 * workers_;
    const std::uint32_t span =
        aligned ? core::ceil_div(stages, whole) : core::ceil_div(left * stages, workers_);
    if (static_cast<int>(stages - span) <= policy.stream_k_cost) return;

    span_ = span;
    pitch_ = aligned ? core::round_up(stages, span) : stages;
    position_ = worker_ * span;
    span_end_ = smaller(position_ + span, left * pitch_);
    regular_end_ = tiles - left;
  }

  int k_blocks_;
  int stage_k_blocks_;
  int splits_;
  std::uint32_t worker_;
  std::uint32_t workers_;
  KSplit regular_;  ///< The next one that is not stream-K's.
  std::uint32_t regular_end_;
  int serial_ = 0;          ///< Its index, where this worker has all splits of a tile.
  std::uint32_t span_ = 0;  ///< A split's k-blocks, or under stream-K a worker's stages.
  std::uint32_t pitch_ = 0;
  std::uint32_t position_ = 0;
  std::uint32_t span_end_ = 0;
};

/// A block's place in its cluster, whose sides are 1 or 2 and are kept as logarithms.
struct ClusterPlace {
  int log_m;
  int log_n;
  int rank;

  NYBL_HOST_DEVICE int size() const { return 1 << (log_m + log_n); }
  NYBL_HOST_DEVICE int m() const { return rank >> log_n; }
  NYBL_HOST_DEVICE int n() const { return rank & log_n; }
};

/// A block's part of an output. Either count may be 0, where a cluster overhangs the edge.
struct TileBounds {
  int token;
  int tokens;
  int feature;
  int features;
};

/// One GEMM's output, cut into tiles for whole clusters.
class TileGrid {
 public:
  NYBL_HOST_DEVICE TileGrid(std::uint32_t tokens, std::uint32_t features, int tile_tokens,
                            int tile_features, ClusterPlace place)
      : tokens_(tokens),
        features_(features),
        tile_tokens_(tile_tokens),
        tile_features_(tile_features),
        place_(place),
        down_((core::ceil_div(tokens, tile_tokens_) + place.log_m) >> place.log_m),
        across_((core::ceil_div(features, tile_features_) + place.log_n) >> place.log_n) {}

  NYBL_HOST_DEVICE std::uint32_t count() const { return down_ * across_; }

  /// How many tokens a tile gets. They are dealt evenly, in multiples of `step`: two half tiles
  /// beat a full one and a sliver.
  NYBL_HOST_DEVICE std::uint32_t share(std::uint32_t step) const {
    const std::uint32_t tiles = down_ << place_.log_m;
    // A division is 20 dependent instructions, and decoding waits for them.
    if (tiles <= 1) return core::round_up(tokens_, step);
    return core::round_up(core::ceil_div(tokens_, tiles), step);
  }

  /// Tiles run down a raster group of tokens, then across, so that a wave shares its operands in
  /// L2.
  NYBL_HOST_DEVICE TileBounds bounds(std::uint32_t tile, std::uint32_t step) const {
    constexpr std::uint32_t kRasterTokens = 2048;
    std::uint32_t row = 0;
    std::uint32_t column = tile;
    if (down_ > 1) {
      const std::uint32_t raster_rows = kRasterTokens / tile_tokens_ >> place_.log_m;
      const std::uint32_t raster_start = tile / (raster_rows * across_) * raster_rows;
      const std::uint32_t height =
          down_ - raster_start < raster_rows ? down_ - raster_start : raster_rows;
      const std::uint32_t in_raster = tile - raster_start * across_;
      column = in_raster / height;
      row = raster_start + in_raster - column * height;
    }
    const std::uint32_t share = this->share(step);
    const std::uint32_t token = ((row << place_.log_m) + place_.m()) * share;
    const std::uint32_t feature = ((column << place_.log_n) + place_.n()) * tile_features_;
    return {static_cast<int>(token < tokens_ ? token : 0), inside(token, share, tokens_),
            static_cast<int>(feature < features_ ? feature : 0),
            inside(feature, tile_features_, features_)};
  }

 private:
  static NYBL_HOST_DEVICE int inside(std::uint32_t first, std::uint32_t length,
                                     std::uint32_t limit) {
    return first >= limit ? 0 : static_cast<int>(limit - first < length ? limit - first : length);
  }

  std::uint32_t tokens_;
  std::uint32_t features_;
  std::uint32_t tile_tokens_;
  std::uint32_t tile_features_;
  ClusterPlace place_;
  std::uint32_t down_;
  std::uint32_t across_;
};

}  // namespace nybl::hopper
