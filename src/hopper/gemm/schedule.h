// Which tile, and which part of its K, each worker does next. A worker is a cluster of blocks.
// This is plain arithmetic, so the host tests it.
#pragma once

#include <cstdint>

#include "core/arithmetic.h"

namespace nybl::hopper {

/// A Config's splits of K fall on multiples of this many chunks, so that no tile changes them.
inline constexpr int kSplitChunks = 4;

struct SplitPolicy {
  /// Above 1, every tile is cut into this many pieces,
  int pieces = 1;
  /// at multiples of this many chunks, a power of two,
  std::int8_t step = kSplitChunks;
  /// and perhaps each tile has a cluster to itself, in which no piece waits as an owner.
  bool in_cluster = false;
  /// Otherwise only the tiles of the last, incomplete wave are cut, into at most this many,
  int tail_pieces = 1;
  /// and only if they are fewer than this,
  int tail_tiles = 0;
  /// and if that saves more than this many stages.
  int tail_cost = 0;

  /// Whether a helper may hand over more than once, and so must wait for its slot to be free.
  NYBL_HOST_DEVICE bool reuses_slots() const { return pieces > 1; }
};

/// The worker that holds a tile's first piece owns it: it adds the other pieces, which belong to
/// the workers right after it, and stores the result.
struct Piece {
  std::uint32_t tile;
  int first_chunk;
  int chunks;
  int helpers;  ///< How many other pieces an owner waits for, or `kHelper`.
};

inline constexpr int kHelper = -1;

class PieceSchedule {
 public:
  NYBL_HOST_DEVICE PieceSchedule(std::uint32_t tiles, int chunks, int stage_chunks,
                                 const SplitPolicy& policy, std::uint32_t worker,
                                 std::uint32_t workers)
      : chunks_(chunks), stage_chunks_(stage_chunks), worker_(worker) {
    if (policy.pieces > 1) {
      cut_every_tile(tiles, policy, workers);
    } else {
      cut_last_wave(tiles, policy, workers);
    }
  }

  /// About how many chunks the pieces to come have: none only if there are no more pieces.
  NYBL_HOST_DEVICE int chunks_to_come() const {
    const int tail = position_ < span_end_ ? static_cast<int>(span_end_ - position_) : 0;
    return tail * stage_chunks_ + (regular_.tile < regular_end_ ? regular_.chunks + 1 : 0);
  }

  NYBL_HOST_DEVICE bool next(Piece& piece) {
    if (regular_.tile < regular_end_) {
      piece = regular_;
      regular_.tile += regular_stride_;
      return true;
    }
    // The last wave's tiles lie end to end, `pitch_` stages each, and each worker takes a span.
    if (position_ >= span_end_) return false;
    const std::uint32_t tile = position_ / pitch_;
    const std::uint32_t tile_start = tile * pitch_;
    const int first = static_cast<int>(position_ - tile_start) * stage_chunks_;
    position_ = smaller(span_end_, tile_start + pitch_);
    const int last = smaller(static_cast<int>(position_ - tile_start) * stage_chunks_, chunks_);
    const auto last_worker = (tile_start + pitch_ - 1) / span_;
    piece = {regular_end_ + tile, first, last - first,
             first == 0 ? static_cast<int>(last_worker - worker_) : kHelper};
    return true;
  }

 private:
  template <class T>
  static NYBL_HOST_DEVICE T smaller(T a, T b) {
    return a < b ? a : b;
  }

  NYBL_HOST_DEVICE void cut_every_tile(std::uint32_t tiles, const SplitPolicy& policy,
                                       std::uint32_t workers) {
    const int pieces = policy.pieces;
    const std::uint32_t team = worker_ / pieces;
    const int index = static_cast<int>(worker_ - team * pieces);
    const int length = (core::ceil_div(chunks_, pieces) + policy.step - 1) & -policy.step;
    const int first = smaller(index * length, chunks_);
    const int helpers = policy.in_cluster ? 0 : index == 0 ? pieces - 1 : kHelper;
    regular_ = {team, first, smaller(length, chunks_ - first), helpers};
    regular_stride_ = workers / pieces;
    regular_end_ = team < regular_stride_ ? tiles : 0;
  }

  NYBL_HOST_DEVICE void cut_last_wave(std::uint32_t tiles, const SplitPolicy& policy,
                                      std::uint32_t workers) {
    regular_ = {worker_, 0, chunks_, 0};
    regular_stride_ = workers;
    regular_end_ = tiles;
    if (policy.tail_pieces == 1 || chunks_ == 0) return;
    const std::uint32_t left = tiles % workers;
    if (left == 0 || static_cast<int>(left) >= policy.tail_tiles) return;

    // A whole number of workers a tile needs fewer partial sums, so it wins unless many would idle.
    const std::uint32_t stages = core::ceil_div(chunks_, stage_chunks_);
    const std::uint32_t whole = smaller<std::uint32_t>(workers / left, policy.tail_pieces);
    const bool aligned =
        static_cast<int>(whole) == policy.tail_pieces || 8 * whole * left >= 7 * workers;
    const std::uint32_t span =
        aligned ? core::ceil_div(stages, whole) : core::ceil_div(left * stages, workers);
    if (static_cast<int>(stages - span) <= policy.tail_cost) return;

    span_ = span;
    pitch_ = aligned ? core::round_up(stages, span) : stages;
    position_ = worker_ * span;
    span_end_ = smaller(position_ + span, left * pitch_);
    regular_end_ = tiles - left;
  }

  int chunks_;
  int stage_chunks_;
  std::uint32_t worker_;
  Piece regular_{};
  std::uint32_t regular_stride_ = 0;
  std::uint32_t regular_end_ = 0;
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
struct Region {
  int token;
  int tokens;
  int feature;
  int features;
};

/// One product's output, cut into tiles for whole clusters.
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

  /// Tiles run down a band of tokens, then across, so that a wave shares its operands in L2.
  NYBL_HOST_DEVICE Region region(std::uint32_t tile, std::uint32_t step) const {
    constexpr std::uint32_t kBandTokens = 2048;
    std::uint32_t row = 0;
    std::uint32_t column = tile;
    if (down_ > 1) {
      const std::uint32_t band_rows = kBandTokens / tile_tokens_ >> place_.log_m;
      const std::uint32_t band_start = tile / (band_rows * across_) * band_rows;
      const std::uint32_t height = down_ - band_start < band_rows ? down_ - band_start : band_rows;
      const std::uint32_t in_band = tile - band_start * across_;
      column = in_band / height;
      row = band_start + in_band - column * height;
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
