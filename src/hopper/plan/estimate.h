// The cost model: how long a plan takes, from what limits the card.
#pragma once

#include <cmath>

#include "hopper/plan/card.h"
#include "hopper/plan/plan.h"

namespace nybl::hopper {

inline constexpr int kMaxStreamKSplits = 16;
inline constexpr int kMaxClusterSplits = 8;

/// Two things at once take the longer time, and up to `loss` more where they are about even.
double overlap(double a, double b, double loss);

/// Bytes a cycle, on a card with this memory.
inline double dram_rate_of(const Card& card, int memory_gbps) {
  return card.dram_rate * memory_gbps / kH100MemoryGbps;
}

/// Under a usual router.
double experts_in_use(double pairs, int experts);

/// At one block to an SM. A cluster stays within a GPC, so large ones leave some SMs idle.
int resident_clusters(int sm_count, int size);

class Estimate {
 public:
  /// `plan` has its tile, its cluster and its pipeline. All three must outlive this.
  Estimate(const Workload& work, const Plan& plan, const Card& card = kH100);

  double cycles(const SplitPolicy& split) const;

  /// Whether every tile can have this many workers, all at once.
  bool fits_workers(int splits) const { return std::ceil(tiles_ - 1e-6) * splits <= workers_; }

  /// Whether every tile can have a cluster of this many blocks, all at once.
  bool fits_clusters(int splits) const;

  /// Whether there are tiles to claim after the first wave. A cluster would have to agree on them.
  bool fits_claims() const { return work_.groups > 1 && cluster_ == Cluster{} && !fits_workers(1); }

  /// No more than these can have work.
  int busy_blocks(const SplitPolicy& split) const;

  /// With the limits that the kernel needs where only it knows how many tiles there are.
  SplitPolicy split_for_any_routing() const;

 private:
  struct Wave {
    double loops = 0;
    double stage = 0;      ///< Of those, one stage.
    double after = 0;      ///< The reduction.
    double streaming = 0;  ///< From DRAM, beside the loops.
  };

  void add_groups(double count, double rows);
  double decoding_cycles() const;
  double sm_cycles(double width, int blocks, double readers) const;
  double k_block_cycles(double busy_workers, double l2_rate, double sharing) const;
  double fullness(double blocks, const SplitPolicy& split) const;
  double sharing(double full, bool is_staggered, const SplitPolicy& split) const;
  double staggered_l2_rate() const;
  double epilogue_cycles() const;
  double sum_bytes(double widths) const;
  double leaving_cycles() const;
  double fixup_cycles(int partials) const;
  double late_cycles(double blocks, const SplitPolicy& split) const;
  double start_cycles(const SplitPolicy& split) const;
  double dram_rate() const { return dram_rate_of(card_, work_.memory_gbps); }
  double dram_slowness(double busy, double full) const;
  Wave wave(std::uint32_t tiles, const SplitPolicy& split) const;

  const Card& card_;
  const Workload& work_;
  const Plan& plan_;
  const TileLayout& tile_;
  Cluster cluster_;
  int slabs_;
  int blocks_;   ///< Of a worker.
  int workers_;  ///< Blocks, or clusters of them, that run at once.
  double tiles_ = 0;
  double dram_bytes_ = 0;
  double slowest_ = 0;  ///< The widest tile's k-block, with the plan's share of an SM.
  // Sums over the tiles, for one k-block.
  double widths_ = 0;
  double partial_widths_ = 0;  ///< As a fix-up rounds them.
  double sm_cycles_[2] = {};   ///< With an SM to itself, and with half of one.
  double power_cycles_ = 0;    ///< The least that the power limit allows, with every SM busy.
  double l2_bytes_ = 0;
};

}  // namespace nybl::hopper
