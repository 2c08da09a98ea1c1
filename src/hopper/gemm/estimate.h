// The cost model: how long a tile and a cluster take on a workload.
#pragma once

#include "hopper/gemm/plan.h"

namespace nybl::hopper {

inline constexpr int kMaxTailPieces = 16;
inline constexpr int kMaxClusterPieces = 8;

class Estimate {
 public:
  Estimate(const Workload& work, const TileLayout& tile, Cluster cluster, int blocks_per_sm);

  const TileLayout& tile() const { return tile_; }

  double cycles(const SplitPolicy& split) const;

  /// Whether every tile can have a cluster of this many blocks, all at once.
  bool fits_clusters(int pieces) const;

  /// No more than these can have work.
  int busy_blocks(const SplitPolicy& split) const;

  /// With the limits that the kernel needs where only it knows how many tiles there are.
  SplitPolicy split_for_any_routing() const;

 private:
  struct Wave {
    double loops = 0;
    double after = 0;      ///< Handing over.
    double streaming = 0;  ///< From DRAM, beside the loops.
  };

  void add_groups(double count, double rows);
  double start_cycles() const;
  double sm_cycles(double width, double bytes) const;
  double chunk_cycles(double busy_workers, double l2_rate) const;
  double sum_bytes() const;
  double handover_cycles(int helpers) const;
  double streaming_cycles(double bytes, double blocks) const;
  Wave wave(std::uint32_t tiles, const SplitPolicy& split) const;

  const Workload& work_;
  const TileLayout& tile_;
  Cluster cluster_;
  int blocks_per_sm_;
  int slabs_;
  int workers_;
  double tiles_ = 0;
  double weight_bytes_ = 0;
  // Sums over the tiles, for one chunk.
  double widths_ = 0;
  double sm_cycles_ = 0;
  double l2_bytes_ = 0;
};

}  // namespace nybl::hopper
