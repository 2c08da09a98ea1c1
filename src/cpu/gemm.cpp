// The driver: hands tiles to threads as they become free, which also balances uneven groups.
#include "cpu/gemm.h"

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "cpu/rows.h"
#include "cpu/schedule.h"
#include "cpu/threads.h"

namespace nybl::cpu {
namespace {

/// With this many tiles each, threads finish close together.
constexpr std::int64_t kTilesPerThread = 8;

template <class Products>
class Driver {
 public:
  Driver(const Products& products, const Plan& plan, const Workspace& workspace)
      : products_(products), plan_(plan), workspace_(workspace), shape_{plan.tile_m, plan.tile_n} {
    const int threads = std::min(omp_get_max_threads(), plan.max_threads);
    count_tiles();
    while (plan.tile_n_is_free && threads > 1 && shape_.features > kSlabFeatures &&
           tiles_ < threads * kTilesPerThread) {
      shape_.features -= kSlabFeatures;
      count_tiles();
    }
  }

  void run() {
    run_team(tiles_ * plan_.split_k > 1, [this] { plan_.split_k == 1 ? work() : work_in_waves(); });
  }

 private:
  void count_tiles() {
    tiles_ = 0;
    for (std::int64_t i = 0; i < products_.count(); ++i) {
      tiles_ += shape_.tiles_in(products_.extent(i));
    }
  }

  /// Calls `body(task, scratch)` for tasks below `end`, until other threads have taken the rest.
  template <class Body>
  void take_tasks(std::int64_t end, const Body& body) {
    const int thread = omp_get_thread_num();
    if (thread >= plan_.max_threads) return;
    const Scratch scratch = plan_.scratch(workspace_, thread);
    std::int64_t task = next_task_.load();
    while (task < end) {
      if (next_task_.compare_exchange_weak(task, task + 1)) body(task, scratch);
    }
  }

  void work() {
    TileCursor cursor(products_, shape_);
    take_tasks(tiles_, [&](std::int64_t task, const Scratch& scratch) {
      const Tile tile = cursor.at(task);
      sum_tile(plan_, tile, 0, workspace_.integers, scratch, scratch.sums);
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
        sum_tile(plan_, summing.at(task / splits), static_cast<int>(task % splits),
                 workspace_.integers, scratch, part(task));
      });
#pragma omp barrier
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
  std::atomic<std::int64_t> next_task_ = 0;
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
  return Plan(largest);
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
  if (plan.integer) {
    const std::int64_t blocks = block_count(problem.k());
    parallel_for(rows, problem.k(), [&](std::int64_t row) {
      read_blocks(problem.x, {0, row, 0, problem.k()}, workspace.integers + row * blocks);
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
