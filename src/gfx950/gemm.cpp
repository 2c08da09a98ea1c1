#include "gfx950/gemm.h"

#include <algorithm>

#include "core/arena.h"
#include "core/text.h"
#include "formats/mxfp4.h"
#include "gfx950/launch.h"
#include "gfx950/layout.h"
#include "gfx950/plan.h"

namespace nybl::gfx950 {
namespace {

using core::ceil_div;

/// A launch takes at most this many rows of each operand. That bounds the grid, and the padding
/// in the workspace when K is tiny.
constexpr std::int64_t kPanelRows = 1 << 17;

/// Strides are not known when the size is asked for, so any operand but a packed one gets room.
struct Scratch {
  Scratch(core::Arena& arena, const core::GemmProblem& problem, const Plan& plan) {
    const std::int64_t m = std::min(problem.m(), kPanelRows);
    const std::int64_t n = std::min(problem.n(), kPanelRows);
    if (problem.x.storage != core::Storage::packed) x = arena.take(packed_bytes(m, problem.k()));
    if (problem.w.storage != core::Storage::packed) w = arena.take(packed_bytes(n, problem.k()));
    if (plan.slices > 1) partials = arena.take<float>(plan.slices * m * core::round_up(n, kQuad));
  }

  void* x = nullptr;
  void* w = nullptr;
  float* partials = nullptr;
};

FloatType float_type(DType dtype) {
  if (dtype == DType::bf16) return FloatType::bf16;
  return dtype == DType::f16 ? FloatType::f16 : FloatType::f32;
}

template <class Array>
std::uint64_t address_of(const Array& array, std::int64_t row, std::int64_t col) {
  if (array.data == nullptr) return 0;
  return reinterpret_cast<std::uintptr_t>(array.data) +
         array.offset(0, row, col) * core::byte_size(array.dtype);
}

OutputArguments output(const core::MutableArray& out, const core::Array& bias, std::int64_t row,
                       std::int64_t col, const GemmArguments& panel) {
  return {.address = address_of(out, row, col),
          .row_stride = out.row_stride,
          .col_stride = out.col_stride,
          .bias = address_of(bias, 0, col),
          .bias_stride = bias.col_stride,
          .type = float_type(out.dtype),
          .bias_type = float_type(bias.dtype),
          .rows = panel.x.rows,
          .cols = panel.w.rows};
}

void launch_tiles(GemmArguments panel, const Plan& plan, const core::Call& call) {
  const Grid grid{ceil_div(panel.x.rows, plan.tile_m) * ceil_div(panel.w.rows, plan.tile_n),
                  plan.slices};
  launch(CodeObject::gemm, core::concat("nybl_gemm_", plan.tile_m, "x", plan.tile_n), grid, &panel,
         call);
}

void launch_split(GemmArguments panel, const Plan& plan, float* partials, const core::Call& call) {
  const std::int64_t pitch = core::round_up(panel.w.rows, kQuad);
  const std::int64_t row_bytes = pitch * sizeof(float);
  ReduceArguments reduce{.out = panel.out,
                         .partials = reinterpret_cast<std::uintptr_t>(partials),
                         .row_stride = row_bytes,
                         .slice_stride = panel.x.rows * row_bytes,
                         .slices = static_cast<std::int32_t>(plan.slices)};
  panel.out = output({partials, DType::f32, 0, pitch, 1}, {}, 0, 0, panel);
  panel.slice_stride = reduce.slice_stride;
  launch_tiles(panel, plan, call);
  launch(CodeObject::reduce, "nybl_reduce", {panel.x.rows, ceil_div(pitch, kThreads * kQuad)},
         &reduce, call);
}

}  // namespace

std::size_t workspace_size(const core::GemmProblem& problem) {
  core::Arena arena;
  const Scratch scratch(arena, problem, plan(problem));
  return arena.size();
}

void gemm(const core::GemmProblem& problem, const core::Call& call) {
  const Plan chosen = plan(problem);
  core::Arena arena(call.workspace);
  const Scratch scratch(arena, problem, chosen);
  const auto load_panel = [&](const core::Matrix& matrix, std::int64_t first, void* room) {
    const std::int64_t rows = std::min(matrix.rows - first, kPanelRows);
    return make_loadable(placement_of(matrix).slice(first, rows), room, call);
  };

  GemmArguments panel{};
  panel.blocks = ceil_div(problem.k(), core::kBlockElements);
  panel.slice_steps = chosen.slice_steps;
  for (std::int64_t col = 0; col < problem.n(); col += kPanelRows) {
    panel.w = load_panel(problem.w, col, scratch.w);
    for (std::int64_t row = 0; row < problem.m(); row += kPanelRows) {
      panel.x = load_panel(problem.x, row, scratch.x);
      panel.out = output(problem.out, problem.bias, row, col, panel);
      if (chosen.slices > 1) {
        launch_split(panel, chosen, scratch.partials, call);
      } else {
        launch_tiles(panel, chosen, call);
      }
    }
  }
}

}  // namespace nybl::gfx950
