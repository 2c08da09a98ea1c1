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
struct Fixup {
  std::uint8_t partials : 6 = 0;        ///< How many it adds first.
  std::uint8_t leaves_partial : 1 = 0;  ///< Whether it then fills its slot, and does not store.
  std::uint8_t is_serial : 1 = 0;       ///< Whether all splits are its own, one after another.

  bool operator==(const Fixup&) const = default;

  /// For split `index` of a tile whose `count` splits are with as many workers.
  static NYBL_HOST_DEVICE Fixup parallel(int index, int count) {
    return {static_cast<std::uint8_t>(index == 0 ? count - 1 : 0), index > 0, false};
  }

  /// The same sums in the same order, and so the same bits.
  static NYBL_HOST_DEVICE Fixup serial(int index, int count) {
    return {index > 0, index + 1 < count, true};
  }
};

struct KSplit {
  std::uint32_t tile;
  int first_k_block;
  int k_blocks;
  Fixup fixup;
};

/// Workers first take whole tiles in turn, and then share those of the last wave.
class SplitSchedule {
 public:
  NYBL_HOST_DEVICE SplitSchedule(std::uint32_t tiles, int k_blocks, int stage_k_blocks,
                                 const SplitPolicy& policy, std::uint32_t worker,
                                 std::uint32_t workers)
      : policy_(policy),
        k_blocks_(k_blocks),
        stage_k_blocks_(stage_k_blocks),
        worker_(worker),
        workers_(workers),
        tile_(worker),
        whole_tiles_(tiles) {
    if (policy.splits > 1) {
      share_split_k(tiles);
    } else if (policy.stream_k_splits > 1 && k_blocks > 0) {
      share_stream_k(tiles);
    }
  }

  /// About how many k-blocks the splits to come have: none only if there are no more splits.
  NYBL_HOST_DEVICE int k_blocks_to_come() const {
    const int shared = position_ < span_end_ ? static_cast<int>(span_end_ - position_) : 0;
    return shared * stage_k_blocks_ + (tile_ < whole_tiles_ ? k_blocks_ + 1 : 0);
  }

  NYBL_HOST_DEVICE bool next(KSplit& split) {
    const int splits = policy_.splits;
    if (tile_ < whole_tiles_) {
      split = splits == 1 ? KSplit{tile_, 0, k_blocks_, {}}
                          : even_split(tile_, serial_, Fixup::serial(serial_, splits));
      if (++serial_ == splits) {
        serial_ = 0;
        tile_ += workers_;
      }
      return true;
    }
    if (position_ >= span_end_) return false;
    if (splits > 1) {
      const std::uint32_t team = worker_ / splits;
      const int index = static_cast<int>(worker_ - team * splits);
      split = even_split(whole_tiles_ + team, index,
                         policy_.in_cluster ? Fixup{} : Fixup::parallel(index, splits));
      position_ = span_end_;
      return true;
    }
    // Stream-K's tiles lie end to end, `pitch_` stages each, and each worker takes a span.
    const std::uint32_t tile = position_ / pitch_;
    const std::uint32_t tile_start = tile * pitch_;
    const int first = static_cast<int>(position_ - tile_start) * stage_k_blocks_;
    position_ = smaller(span_end_, tile_start + pitch_);
    const int last = smaller(static_cast<int>(position_ - tile_start) * stage_k_blocks_, k_blocks_);
    const auto last_worker = (tile_start + pitch_ - 1) / span_;
    split = {whole_tiles_ + tile, first, last - first,
             Fixup::parallel(first, static_cast<int>(last_worker - worker_) + 1)};
    return true;
  }

 private:
  template <class T>
  static NYBL_HOST_DEVICE T smaller(T a, T b) {
    return a < b ? a : b;
  }

  NYBL_HOST_DEVICE KSplit even_split(std::uint32_t tile, int index, Fixup fixup) const {
    const int length =
        (core::ceil_div(k_blocks_, policy_.splits) + policy_.step - 1) & -policy_.step;
    const int first = smaller(index * length, k_blocks_);
    return {tile, first, smaller(length, k_blocks_ - first), fixup};
  }

  /// The last wave's tiles get a worker for each split, if there are that many.
  NYBL_HOST_DEVICE void share_split_k(std::uint32_t tiles) {
    const std::uint32_t left = tiles < workers_ ? tiles : tiles % workers_;
    if (left * policy_.splits > workers_) return;
    whole_tiles_ = tiles - left;
    span_end_ = worker_ < left * policy_.splits ? 1 : 0;
  }

  NYBL_HOST_DEVICE void share_stream_k(std::uint32_t tiles) {
    const std::uint32_t left = tiles % workers_;
    if (left == 0 || static_cast<int>(left) >= policy_.stream_k_tiles) return;

    // A whole number of workers a tile needs fewer partial sums, so it wins unless many would idle.
    const std::uint32_t stages = core::ceil_div(k_blocks_, stage_k_blocks_);
    const std::uint32_t whole = smaller<std::uint32_t>(workers_ / left, policy_.stream_k_splits);
    const bool aligned =
        static_cast<int>(whole) == policy_.stream_k_splits || 8 * whole * left >= 7 * workers_;
    const std::uint32_t span =
        aligned ? core::ceil_div(stages, whole) : core::ceil_div(left * stages, workers_);
    if (static_cast<int>(stages - span) <= policy_.stream_k_cost) return;

    span_ = span;
    pitch_ = aligned ? core::round_up(stages, span) : stages;
    position_ = worker_ * span;
    span_end_ = smaller(position_ + span, left * pitch_);
    whole_tiles_ = tiles - left;
  }

  const SplitPolicy& policy_;  ///< It must outlive this.
  int k_blocks_;
  int stage_k_blocks_;
  std::uint32_t worker_;
  std::uint32_t workers_;
  std::uint32_t tile_;
  std::uint32_t whole_tiles_;
  int serial_ = 0;  ///< The next split of `tile_`.
  std::uint32_t span_ = 0;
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
    return down_ == 0 ? 0 : core::round_up(core::ceil_div(tokens_, down_ << place_.log_m), step);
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
