#include "core/layers.h"

#include <algorithm>

#include "core/arena.h"

namespace nybl::core {
namespace {

/// Gives `reader` its memory, and returns the same for the step that writes it.
MutableArray take_rows(Arena& arena, Matrix& reader) {
  constexpr int kRowAlignment = 128;  // A cache line, and more than TMA asks for.
  const DType dtype = reader.values.dtype;
  const std::int64_t row_bytes = round_up(reader.cols * byte_size(dtype), kRowAlignment);
  const MutableArray rows{arena.take(reader.rows * row_bytes), dtype, 0,
                          row_bytes / byte_size(dtype), 1};
  reader.values = read_only(rows);
  return rows;
}

/// The last part of a workspace. A call knows that it is large enough, and need not ask again.
template <class Measure>
Buffer take_rest(Arena& arena, Buffer workspace, Measure measure) {
  if (workspace.data == nullptr) return arena.take_buffer(measure());
  return arena.rest_of(workspace);
}

}  // namespace

BlockSteps::BlockSteps(const Backend& backend, const BlockProblem& problem, Buffer workspace)
    : up(problem.up), down(problem.down) {
  Arena arena(workspace);
  up.out = take_rows(arena, down.x);
  scratch = take_rest(arena, workspace, [&] {
    return std::max(up.has_output() ? backend.workspace_size(up) : 0, backend.workspace_size(down));
  });
  bytes = arena.size();
}

MoeSteps::MoeSteps(const Backend& backend, const MoeProblem& problem, Buffer workspace)
    : dispatch{problem.x, problem.choices}, experts(problem.experts) {
  auto& [up, down] = experts;
  Arena arena(workspace);
  dispatch.ends = arena.take<std::int32_t>(problem.choices.experts);
  dispatch.sorted_row = arena.take<std::int32_t>(up.m());
  dispatch.sorted_weights = arena.take<float>(up.m());
  dispatch.sorted_tokens = arena.take<std::int32_t>(up.m());
  dispatch.sorted_x = take_rows(arena, up.x);
  up.ends = down.ends = {dispatch.ends, DType::i32, 0, 0, 1};
  (problem.weigh_input ? up.x_weights : down.out_weights) = dispatch.sorted_weights;
  // The first product is done with the sorted rows, so the second one overwrites them.
  down.out = dispatch.sorted_x;
  combine = {up.x.values,    dispatch.sorted_row,   problem.x.rows,
             problem.x.cols, problem.choices.top_k, problem.out};
  scratch = take_rest(arena, workspace, [&] { return backend.workspace_size(experts); });
  bytes = arena.size();
}

}  // namespace nybl::core
