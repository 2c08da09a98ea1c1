// What the mainloop asks of each of its policies. instantiate.cuh chooses them.
#pragma once

#include <concepts>

#include "hopper/mainloop/work.cuh"
#include "hopper/operands/load_job.cuh"

namespace nybl::hopper {

/// One of a kernel's K loops: how many tokens it multiplies, and how its operands lie.
template <int kTokens, bool kXIsMnMajor, bool kWIsMnMajor>
struct KLoop {
  static constexpr int kWidth = kTokens;
  static constexpr bool kMnMajorX = kXIsMnMajor;
  static constexpr bool kMnMajorW = kWIsMnMajor;
};

// Version 14 cannot lay out concepts.
// clang-format off

/// A producer warp's copies of one operand, for one work.
template <class Loader, class StagePart>
concept StageLoader = std::constructible_from<Loader, const LoadJob&> &&
    requires(const Loader loader, StagePart& part, int k_block, ptx::Mbarrier& full) {
  /// Starts the copies, and gives the bytes that `full` must wait for.
  { loader.load(part, k_block, full) } -> std::same_as<int>;
};

/// How operands reach a stage, and the tensor cores from there. A consumer makes one for each work.
template <class Operands, class Tile>
concept OperandPolicy = std::derived_from<Operands, OperandDefaults> &&
    StageLoader<typename Operands::Activations, typename Tile::StageX> &&
    StageLoader<typename Operands::Weights, typename Tile::StageW> &&
    std::constructible_from<Operands, const GemmParams&, const Work&, ThreadCoord> &&
    requires(Operands operands, typename Tile::AccumulatorBits& bits,
             typename Tile::Accumulators& acc, const Stage<Tile>& stage, const Work& work,
             void (*release_previous)(), Stage<Tile> (*wait_for_next)()) {
  /// Starts a stage's wgmmas, and frees the stage before once that one's have ended.
  operands.template multiply<KLoop<Tile::kTokens, false, false>>(bits, stage, release_previous,
                                                                 wait_for_next);
  /// Turns the accumulators into floats of their true size.
  operands.finish(acc, work);
};

/// Which work a block does next. Every warp of the producer runs one, and all get the same answers.
template <class Scheduler>
concept SchedulerPolicy = std::constructible_from<Scheduler, const GemmParams&,
                                                  typename Scheduler::SharedStorage&, ThreadCoord> &&
    requires(Scheduler scheduler, Work& work, const GemmParams& params) {
  { scheduler.next(work) } -> std::same_as<bool>;
  { scheduler.k_blocks_to_come() } -> std::same_as<int>;
  { scheduler.input(kX) } -> std::same_as<Input>;
  { Scheduler::weight_group(work) } -> std::same_as<int>;
  { Scheduler::output(params, work) } -> std::same_as<Output>;
};

/// How the splits of a tile's K are added.
template <class Reduction, class Tile>
concept ReductionPolicy = requires(const GemmParams& params, const Work& work, ThreadCoord coord,
                                   typename Tile::Accumulators& acc, std::byte* stages) {
  /// Gives whether this block now has whole sums to store,
  { Reduction::reduce(params, work, coord, acc, stages) } -> std::same_as<bool>;
  /// which are for this part of the tile.
  { Reduction::stored_part(params, work, coord) } -> std::same_as<TileBounds>;
};

/// What an output is, given its sums. It is made before the K loop, which hides its loads.
template <class Epilogue, class Tile>
concept EpiloguePolicy =
    std::constructible_from<Epilogue, const GemmParams&, const Work&, ThreadCoord> &&
    requires(Epilogue epilogue, const Work& work, ThreadCoord coord,
             typename Tile::Accumulators& acc, int slab, int step, float alpha,
             typename Epilogue::Inputs inputs, float (&values)[Tile::kTokenStep / 2]) {
  Epilogue::kOutputSlabs;
  /// After the K loop.
  epilogue.prepare();
  /// Picks the registers for one step of tokens, so `slab` and `step` are constants.
  { epilogue.inputs(acc, slab, step) } -> std::same_as<typename Epilogue::Inputs>;
  /// For any form, after `prepare_any_form`. Where `Output::is_usual`, `with_quick_form(use)` gives
  /// `use` an object whose `values` is the same, but short.
  epilogue.values(inputs, alpha, values);
  epilogue.prepare_any_form(work, coord);
};

// clang-format on

}  // namespace nybl::hopper
