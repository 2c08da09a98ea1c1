// The driver: hands tiles to threads as they become free, which also balances uneven groups.
#include "cpu/gemm.h"

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <limits>

#include "cpu/rows.h"
#include "cpu/schedule.h"
#include "cpu/threads.h"

namespace nybl::cpu {
namespace {

template <class Products>
class Driver {
 public:
  Driver(const Products& products, const Plan& plan, const Workspace& workspace)
      : products_(products), plan_(plan), workspace_(workspace), shape_{plan.tile_m, plan.tile_n} {
    const int threads = std::min(omp_get_max_threads(), plan.max_threads);
    if (plan.tile_n_is_free && threads > 1) narrow_tiles(threads);
    for (std::int64_t i = 0; i < products.count(); ++i) {
      tiles_ += shape_.tiles_in(products.extent(i));
    }
  }

  void run() {
    run_team(tiles_ * plan_.split_k > 1, [this] { plan_.split_k == 1 ? work() : work_in_waves(); });
  }

 private:
  /// Narrow tiles let threads finish together, but each reads its rows of x again.
  void narrow_tiles(int threads) {
    double best = std::numeric_limits<double>::infinity();
    for (TileShape shape = shape_; shape.features > 0; shape.features -= kSlabFeatures) {
      if (const double time = duration(shape, threads); time < best) {
        best = time;
        shape_ = shape;
      }
    }
  }

  /// In the time of one slab. Threads differ in speed, so the last tile ends about half a tile
  /// late.
  double duration(const TileShape& shape, int threads) const {
    constexpr double kRowsPerSlab = 512;  // Reading so many rows takes as long as a slab.
    std::int64_t tiles = 0;
    std::int64_t rows = 0;
    for (std::int64_t i = 0; i < products_.count(); ++i) {
      const Extent extent = products_.extent(i);
      if (extent.rows == 0) continue;
      tiles += shape.tiles_in(extent);
      rows += extent.rows * core::ceil_div(extent.features, shape.features);
    }
    const double reading =
        static_cast<double>(rows) / kRowsPerSlab / static_cast<double>(tiles + 1);
    const double slabs = plan_.matrices * shape.features / double{kSlabFeatures};
    return (static_cast<double>(core::ceil_div(tiles, threads)) + 0.5) * (slabs + reading);
  }

  /// Calls `body(task, scratch)` for tasks below `end`, until other threads have taken the rest.
  template <class Body>
  void take_tasks(std::int64_t end, const Body& body) {
    const int thread = omp_get_thread_num();
    if (thread >= plan_.max_threads) return;
    const Scratch scratch = plan_.scratch(workspace_, thread);
    for (std::int64_t task = next_task_++; task < end; task = next_task_++) body(task, scratch);
  }

  void work() {
    TileCursor cursor(products_, shape_);
    take_tasks(tiles_, [&](std::int64_t task, const Scratch& scratch) {
      const Tile tile = cursor.at(task);
      sum_tile(plan_, tile, 0, workspace_, scratch, scratch.sums);
      finish_tile(tile, scratch.sums);
    });
  }

  /// Split-K: the parts of a few tiles are summed apart, and then added in order.
  void work_in_waves() {
    const int splits = plan_.split_k;
    TileCursor summing(products_, shape_);
    TileCursor adding(products_, shape_);
    for (std::int64_t first = 0; first < tiles_; first += plan_.wave_tiles) {
      const std::int64_t end = std::min(first + plan_.wave_tiles, tiles_);
      const auto part = [&](std::int64_t task) {
        return workspace_.partial_sums + (task - first * splits) * plan_.tile_sums();
      };
      take_tasks(end * splits, [&](std::int64_t task, const Scratch& scratch) {
        sum_tile(plan_, summing.at(task / splits), static_cast<int>(task % splits), workspace_,
                 scratch, part(task));
      });
#pragma omp barrier
#pragma omp single nowait
      next_task_ = end * splits;
#pragma omp for schedule(static)
      for (std::int64_t number = first; number < end; ++number) {
        const Tile tile = adding.at(number);
        float* sums = part(number * splits);
        for (int split = 1; split < splits; ++split) {
          std::transform(sums, sums + tile.sum_count(), part(number * splits + split), sums,
                         [](float sum, float addend) { return sum + addend; });
        }
        finish_tile(tile, sums);
      }
    }
  }

  const Products& products_;
  const Plan& plan_;
  const Workspace& workspace_;
  TileShape shape_;
  std::int64_t tiles_ = 0;
  alignas(kLineBytes) std::atomic<std::int64_t> next_task_ = 0;
};

void write_zeros(const core::GemmProblem& problem, std::int64_t first_row) {
  static constexpr Piece<float> kZeros{};
  parallel_for(problem.m() - first_row, problem.n(), [&](std::int64_t i) {
    for_each_piece({0, first_row + i, 0, problem.n()},
                   [&](const Run& piece) { write_raw(kZeros.data(), problem.out, piece); });
  });
}

Plan plan_for(const core::ListProblems& list) {
  core::GemmProblem largest{.x = {.format = core::format_of(list.in_dtype)},
                            .w = {.format = core::format_of(list.in_dtype)},
                            .options = list.options};
  for (const DeviceListProblem& entry : list.entries) {
    largest.x.rows = std::max<std::int64_t>(largest.x.rows, entry.m);
    largest.w.rows = std::max<std::int64_t>(largest.w.rows, entry.n);
    largest.w.cols = std::max<std::int64_t>(largest.w.cols, entry.k);
  }
  return Plan(largest, false);
}

}  // namespace

std::size_t workspace_size(const core::GemmProblem& problem) {
  return Plan(problem).workspace().bytes;
}

void gemm(const core::GemmProblem& problem, const core::Call& call) {
  const Plan plan(problem);
  if (call.dry_run != nullptr) return call.dry_run->push_back(plan.step(problem.options.config));
  const Workspace workspace = plan.workspace(call.workspace);
  const GroupProducts products{problem};
  const std::int64_t rows = products.end(products.count() - 1);
  if (plan.arithmetic == Arithmetic::integer || plan.shares_terms) {
    const std::int64_t blocks = block_count(problem.k());
    parallel_for(rows, problem.k(), [&](std::int64_t row) {
      const Run run{0, row, 0, problem.k()};
      if (plan.folds) {
        fold_row(problem.x, row, workspace.terms, workspace.folded);
      } else if (plan.shares_terms) {
        read_blocks(problem.x, run, problem.w.format, workspace.terms, row);
      } else {
        read_blocks(problem.x, run, workspace.integers + row * blocks);
      }
    });
  }
  Driver(products, plan, workspace).run();
  if (problem.zero_tail && rows < problem.m()) write_zeros(problem, rows);
}

std::size_t workspace_size(const core::ListProblems& list) {
  return plan_for(list).workspace().bytes;
}

void gemm_list(const core::ListProblems& list, const core::Call& call) {
  const Plan plan = plan_for(list);
  if (call.dry_run != nullptr) return call.dry_run->push_back(plan.step(list.options.config));
  const Workspace workspace = plan.workspace(call.workspace);
  const ListProducts products{list};
  Driver(products, plan, workspace).run();
}

}  // namespace nybl::cpu
