#include "hopper/launch/gemm_call.h"

#include <cmath>
#include <random>

#include "hopper/launch/kernels.h"
#include "hopper/launch/tensor_maps.h"
#include "hopper/plan/candidates.h"

namespace nybl::hopper {
namespace {

using core::GemmProblem;
using core::Matrix;

std::uint64_t random_flag() {
  thread_local std::mt19937_64 engine(std::random_device{}());
  return engine() | 1;
}

EpilogueForm epilogue_form(const GemmProblem& p) {
  if (!p.activation) return p.out_weights == nullptr ? EpilogueForm::plain : EpilogueForm::full;
  const Activation& a = *p.activation;
  if (!p.gated || a.kind != ActivationKind::silu || p.x_weights != nullptr)
    return EpilogueForm::general;
  const bool is_plain = p.bias.data == nullptr && p.up_bias.data == nullptr &&
                        std::isinf(a.limit) && a.up_offset == 0;
  return is_plain ? EpilogueForm::plain : EpilogueForm::full;
}

void make_maps(GemmParams& params, OperandKind kind, Family family, const Plan& plan) {
  const bool maps_output = plan.tile.stores_by_tma && params.has_usual_output;
  const bool takes_last_map = maps_output && out_map_index(kind, family) == kLastX;
  if (maps_output)
    (takes_last_map ? params.last_x_map : params.maps[kUp]) = make_output_map(params);
  if (params.k_blocks == 0) return;
  // A last box takes the longer producer loop, which slows a wide tile's decoding by up to 10%.
  const bool needs_short_loop =
      is_packed(kind) && plan.cluster == Cluster{} && plan.share(params.m) > 160;
  map_activations(params, plan, !takes_last_map && !needs_short_loop);
  map_weights(params, kind, plan.tile);
}

}  // namespace

core::Array GemmCall::weight_input(int index) const {
  const Matrix& w = weights(problem_, index);
  if (w.storage == core::Storage::packed) return packed_array(w, w.values.data);
  return scratch_.packed_tiles[index] != nullptr ? packed_array(w, scratch_.packed_tiles[index])
                                                 : w.values;
}

GemmParams GemmCall::params(TierGate gate) const {
  GemmParams params{};
  params.gate = gate;
  params.m = static_cast<int>(problem_.m());
  params.n = static_cast<int>(problem_.n());
  params.k = static_cast<int>(problem_.k());
  params.inputs[kX] = problem_.x.values;
  for (int i = 0; i < matrix_count(problem_); ++i) {
    const core::Array& w = params.inputs[kW + i] = weight_input(i);
    if (!is_packed(kind_of(problem_))) continue;
    params.w_factors[i] = reinterpret_cast<const float*>(static_cast<const std::byte*>(w.data) +
                                                         row_factors_offset(w, problem_.n()));
  }
  if (problem_.w.format == core::Format::int4) params.int4 = Int4Layout::of(problem_.w);
  params.groups = static_cast<int>(problem_.w.groups);
  if (problem_.grouped) params.ends = problem_.ends;
  params.zero_tail = problem_.grouped && problem_.zero_tail;
  params.scratch = scratch_.split;
  params.scratch.raised = random_flag();
  params.has_biases = problem_.bias.data != nullptr || problem_.up_bias.data != nullptr;
  params.biases[0] = problem_.bias;
  params.biases[1] = problem_.up_bias;
  params.form = epilogue_form(problem_);
  params.activation = problem_.activation.value_or(Activation{});
  params.row_weights = problem_.activation ? problem_.x_weights : problem_.out_weights;
  params.out = problem_.out;
  return params;
}

Launched GemmCall::launch(const GemmParams& given, OperandKind kind) const {
  GemmParams params = given;
  const Family family = family_of(problem_);
  params.k_blocks = static_cast<int>(core::ceil_div(problem_.k(), k_block_elements(kind)))
                    << params.log_x_terms;
  Workload work{kind,
                family,
                params.m,
                params.n,
                params.k_blocks,
                params.groups,
                problem_.options.batch_invariant,
                for_tier(kind, family, problem_.options.config),
                launcher_.sm_count()};
  if (params.k_blocks > 0) find_load_paths(params, kind, family);
  work.is_ragged = params.ends.data != nullptr;
  work.is_gathered = params.x_path == LoadPath::gathered;
  work.has_transposed_operand =
      params.x_path == LoadPath::mn_major || params.w_path == LoadPath::mn_major;
  work.follows_pass = bf16_terms(problem_) > 0;
  work.previous_bytes = scratch_.tiers ? 0 : layer_.first.shared_bytes;
  work.may_claim = layer_.progress.has_value();
  const GemmLaunch gemm(work, launcher_);
  const Plan& chosen = gemm.plan();
  params.has_usual_output = has_usual_output(params, kind, family);
  if (launcher_.dry_run() == nullptr) make_maps(params, kind, family, chosen);
  // An expert layer's second GEMM starts only once its first has waited for the sort.
  params.schedules_early = !work.is_ragged || (problem_.grouped && layer_.first.shared_bytes > 0);
  params.prefetches_maps = params.k_blocks > 0 && params.x_path != LoadPath::non_tma &&
                           params.w_path != LoadPath::non_tma;
  const bool has_packed_here =
      scratch_.packed_tiles[0] != nullptr && kind != OperandKind::mxfp4_plain;
  const bool prefetches = params.prefetches_maps && params.schedules_early &&
                          !params.gate.is_conditional() && !has_packed_here;
  params.prefetch_k_blocks = prefetches ? chosen.prefetch_k_blocks : 0;
  params.weights_are_settled = prefetches && layer_.first.shared_bytes > 0;
  params.progress = layer_.progress.value_or(nullptr);
  // Down may run beside this GEMM if it overwrites nothing in use: its output takes the room of
  // the gathering pass, and its partial sums that of this GEMM's.
  params.gives_head_start = work.is_gathered && chosen.split.claims && !scratch_.tiers;
  params.takes_head_start = layer_.first.gives_head_start && params.weights_are_settled &&
                            !work.follows_pass && !scratch_.tiers;
  gemm.launch(params);
  return {chosen.blocks_per_sm * chosen.shared_bytes, params.gives_head_start};
}

}  // namespace nybl::hopper
