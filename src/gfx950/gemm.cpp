#include "gfx950/gemm.h"

#include <algorithm>

#include "core/arena.h"
#include "core/text.h"
#include "gfx950/convert.h"
#include "gfx950/launch.h"
#include "gfx950/plan.h"

namespace nybl::gfx950 {
namespace {

using core::ceil_div;
using std::int64_t;

/// The most rows of x and of w that one launch takes.
struct Panels {
  Panels(const core::GemmProblem& problem, const Plan& plan) {
    constexpr int64_t kPaddedRows = 1 << 17;  // A packed row takes 128 bytes, however small K is.
    constexpr int64_t kMaxTiles = 1 << 22;    // A grid's threads are counted in 32 bits.
    n = std::min(problem.n(), problem.k() < kStepBytes ? kPaddedRows : 1 << 24);
    const int64_t pairs_of_tiles = kMaxTiles / 2 / ceil_div(n, plan.tile_n());
    m = std::min({problem.m(), kPaddedRows, 2 * pairs_of_tiles * plan.tile_m()});
  }

  int64_t m;
  int64_t n;
};

/// Strides are not known when the size is asked for, so any operand but a packed one gets room.
struct Scratch {
  Scratch(core::Arena& arena, const core::GemmProblem& problem, const Plan& plan) {
    const auto room = [&](const core::Matrix& matrix, int64_t rows) -> void* {
      if (matrix.storage == core::Storage::packed) return nullptr;
      return arena.take(packed_bytes({matrix.format, rows, problem.k()}));
    };
    const auto [m, n] = Panels(problem, plan);
    x = room(problem.x, m);
    w = room(problem.w, n);
    if (plan.slices > 1) partials = arena.take<float>(plan.slices * m * core::round_up(n, kQuad));
  }

  void* x = nullptr;
  void* w = nullptr;
  float* partials = nullptr;
};

/// The kernel reaches the first `blocks` blocks of a tile's rows by offsets of 31 bits.
bool is_within_reach(const Layout& layout, int blocks) {
  constexpr int kMostRows = 256;
  return layout.row_stride >= 0 && layout.block_stride >= 0 &&
         layout.offset(kMostRows - 1, blocks - 1) < int64_t{1} << 31;
}

/// It loads whole, aligned blocks.
bool has_loadable_values(const Placement& source) {
  const Layout& values = source.values;
  const int block_elements = source.is_float() ? kWordElements : kBlockElements;
  return (source.whole_blocks || source.k % block_elements == 0) &&
         values.item_stride == (source.is_float() ? 2 : 1) && values.address % kBlockBytes == 0 &&
         values.row_stride % kBlockBytes == 0 &&
         is_within_reach(values, tile_k(source.is_float()) / block_elements);
}

bool has_loadable_scales(const Placement& source, const Plan& plan) {
  if (source.is_float()) return true;
  const bool in_words = source.shuffled_scales && source.scales.address % 4 == 0;
  return is_within_reach(source.scales, kStepBlocks) &&
         (in_words || !needs_shuffled_scales(plan.tile_m(), plan.tile_n(), plan.floats));
}

/// `source` as the kernel takes it. What it cannot load in place is to be packed into `scratch`.
OperandArguments make_loadable(const Placement& source, const Plan& plan, void* scratch,
                               Relayouts& relayouts) {
  const Placement packed = packed_at(scratch, source);
  OperandArguments result{source.values, source.scales, static_cast<std::int32_t>(source.rows)};
  if (!has_loadable_values(source)) {
    relayouts.add_values(source, packed);
    result.values = packed.values;
  }
  if (!has_loadable_scales(source, plan)) {
    relayouts.add_scales(source, packed);
    result.scales = packed.scales;
  }
  return result;
}

OutputArguments output(const core::MutableArray& out, const core::Array& bias, int64_t row,
                       int64_t col, const GemmArguments& panel) {
  const int size = core::byte_size(out.dtype);
  OutputArguments result{};
  result.address = reinterpret_cast<std::uintptr_t>(out.data) + out.offset(0, row, col) * size;
  result.row_stride = out.row_stride * size;
  result.col_stride = out.col_stride * size;
  result.type = float_type(out.dtype);
  result.rows = panel.x.rows;
  result.cols = panel.w.rows;
  if (bias.data != nullptr) {
    result.bias_stride = bias.col_stride * core::byte_size(bias.dtype);
    result.bias = reinterpret_cast<std::uintptr_t>(bias.data) + col * result.bias_stride;
    result.bias_type = float_type(bias.dtype);
  }
  return result;
}

void launch_tiles(GemmArguments panel, const Plan& plan, core::Format x, const core::Call& call) {
  const Grid grid{ceil_div(panel.x.rows, plan.tile_m()) * ceil_div(panel.w.rows, plan.tile_n()),
                  plan.slices};
  const std::string type = plan.floats ? core::concat(core::row_of(x).dtype, "_") : "";
  launch(CodeObject::gemm, core::concat("nybl_gemm_", type, plan.tile_m(), "x", plan.tile_n()),
         grid, &panel, call,
         {.kernel = "gemm",
          .tier = plan.floats ? "bf16" : "fp4",
          .reduction = plan.slices > 1      ? "workspace"
                       : plan.waves().k > 1 ? "lds"
                                            : "",
          .config = plan.config});
}

void launch_split(GemmArguments panel, const Plan& plan, core::Format x, float* partials,
                  const core::Call& call) {
  const int64_t pitch = core::round_up(panel.w.rows, kQuad);
  const int64_t row_bytes = pitch * sizeof(float);
  ReduceArguments reduce{.out = panel.out,
                         .partials = reinterpret_cast<std::uintptr_t>(partials),
                         .row_stride = row_bytes,
                         .slice_stride = panel.x.rows * row_bytes,
                         .slices = static_cast<std::int32_t>(plan.slices)};
  panel.out = output({partials, DType::f32, 0, pitch, 1}, {}, 0, 0, panel);
  panel.slice_stride = reduce.slice_stride;
  launch_tiles(panel, plan, x, call);
  launch(CodeObject::reduce, "nybl_reduce", {panel.x.rows, ceil_div(pitch, kThreads * kQuad)},
         &reduce, call, {.kernel = "reduce"});
}

}  // namespace

std::size_t workspace_size(const core::GemmProblem& problem) {
  core::Arena arena;
  const Scratch scratch(arena, problem, plan(problem));
  return arena.size();
}

void gemm(const core::GemmProblem& problem, const core::Call& call) {
  const Plan chosen = plan(problem);
  const Panels panels(problem, chosen);
  core::Arena arena(call.workspace);
  const Scratch scratch(arena, problem, chosen);

  GemmArguments panel{};
  panel.k = problem.k();
  panel.slice_k = chosen.slice_k;
  for (int64_t col = 0; col < problem.n(); col += panels.n) {
    for (int64_t row = 0; row < problem.m(); row += panels.m) {
      Relayouts relayouts;
      const auto load = [&](const core::Matrix& matrix, int64_t first, int64_t most, void* room) {
        const Placement rows =
            placement_of(matrix).slice(first, std::min(matrix.rows - first, most));
        return make_loadable(rows, chosen, room, relayouts);
      };
      if (row == 0) panel.w = load(problem.w, col, panels.n, scratch.w);
      panel.x = load(problem.x, row, panels.m, scratch.x);
      relayouts.launch(call);
      panel.out = output(problem.out, problem.bias, row, col, panel);
      if (chosen.slices > 1) {
        launch_split(panel, chosen, problem.x.format, scratch.partials, call);
      } else {
        launch_tiles(panel, chosen, problem.x.format, call);
      }
    }
  }
}

}  // namespace nybl::gfx950
