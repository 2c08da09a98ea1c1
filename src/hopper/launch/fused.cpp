#include "hopper/launch/fused.h"

#include <array>

#include "core/arena.h"
#include "hopper/convert/convert.h"
#include "hopper/fused/fused.h"
#include "hopper/launch/scratch.h"
#include "hopper/launch/tensor_maps.h"
#include "hopper/plan/fusion.h"
#include "hopper/plan/tiers.h"

namespace nybl::hopper {
namespace {

using core::Matrix;
using core::MoeProblem;

/// In the order of `FusedParams::matrices`.
std::array<const Matrix*, 3> matrices_of(const MoeProblem& problem) {
  return {&problem.experts.up.w, &problem.experts.up.up, &problem.experts.down.w};
}

/// None unless the kernel can take the operands as they are. Its order of sums depends on the
/// routing, and it has no tiles to configure.
std::optional<LayerSizes> sizes_to_fuse(const MoeProblem& problem) {
  const auto& [up, down] = problem.experts;
  const OperandKind kind = kind_of(up);
  const auto is_ready = [&](const Matrix* w) {
    return !is_packed(kind) || w->storage == core::Storage::packed;
  };
  if (up.options.batch_invariant || up.options.config != Config{} ||
      down.options.config != Config{} || !up.gated || !up.has_output() || kind_of(down) != kind ||
      bf16_terms(up) > 0 || !std::ranges::all_of(matrices_of(problem), is_ready)) {
    return std::nullopt;
  }
  const LayerSizes layer{kind,
                         static_cast<int>(problem.x.rows),
                         problem.choices.top_k,
                         problem.choices.experts,
                         static_cast<int>(up.k()),
                         static_cast<int>(up.n())};
  return may_fuse(layer) ? std::optional(layer) : std::nullopt;
}

PartialSums take_partials(const LayerSizes& layer, core::Arena& arena) {
  const std::size_t rows = layer.pairs() + kMostFusedWorkers * layer.group_tokens();
  const int row_floats = core::round_up(layer.d, kSlabRows);
  return {arena.take<float>(rows * row_floats), arena.take<PairRows>(layer.pairs()), row_floats,
          layer.pairs(), layer.group_tokens()};
}

/// Gives whether TMA can load it.
bool describe_matrix(const Matrix& w, int index, bool makes_map, FusedParams& params) {
  const core::Array array =
      w.storage == core::Storage::packed ? packed_array(w, w.values.data) : w.values;
  if (!core::row_of(w.format).is_quantized()) {
    if (load_path_for(array, w.groups, w.rows, w.cols, 2) != LoadPath::k_major) return false;
    if (makes_map) {
      params.maps[index] =
          make_tensor_map(array, LoadPath::k_major, w.groups, w.rows, w.cols, kSlabRows);
    }
    return true;
  }
  params.matrices[index] = {static_cast<const std::byte*>(array.data), array.group_stride,
                            array.row_stride, row_factors_offset(array, w.rows),
                            w.format == core::Format::int4 ? Int4Layout::of(w) : Int4Layout{}};
  return true;
}

}  // namespace

std::size_t fused_workspace(const MoeProblem& problem) {
  core::Arena arena;
  if (const auto layer = sizes_to_fuse(problem)) take_partials(*layer, arena);
  return arena.size();
}

bool run_fused(const MoeProblem& problem, Buffer workspace, const Launcher& launcher) {
  const auto layer = sizes_to_fuse(problem);
  if (!layer || !can_gather(problem.x)) return false;
  const auto fusion = plan_fusion(*layer, launcher.sm_count(), launcher.memory_gbps());
  if (!fusion) return false;
  const void* kernel = fused_kernel(layer->kind);
  const Launcher::Shape shape{static_cast<unsigned>(fusion->workers * fusion->cluster),
                              kFusedThreads, fusion->memory.bytes(), fusion->cluster};
  if (launcher.resident_clusters(kernel, shape) == 0) return false;

  const auto& [up, down] = problem.experts;
  core::Arena arena(workspace);
  FusedParams params{.maps = {},
                     .choices = problem.choices,
                     .partials = take_partials(*layer, arena),
                     .matrices = {},
                     .x = problem.x.values,
                     .d = layer->d,
                     .h = layer->h,
                     .cluster = fusion->cluster,
                     .memory = fusion->memory,
                     .weighs_input = problem.weigh_input,
                     .has_biases = up.bias.data != nullptr || up.up_bias.data != nullptr,
                     .biases = {up.bias, up.up_bias},
                     .activation = up.activation.value_or(Activation{})};
  for (int index = 0; const Matrix* w : matrices_of(problem)) {
    if (!describe_matrix(*w, index++, launcher.dry_run() == nullptr, params)) return false;
  }
  launcher.launch("fused_layer", kernel, shape, &params);
  if (launcher.dry_run() != nullptr) launcher.dry_run()->back().tier = traits_of(layer->kind).tier;
  add_partials(
      {params.partials, problem.choices, problem.weigh_input, down.bias, problem.out, layer->d},
      layer->tokens, launcher);
  return true;
}

}  // namespace nybl::hopper
