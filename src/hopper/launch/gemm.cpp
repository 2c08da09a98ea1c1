#include "hopper/launch/gemm.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <random>

#include "formats/mxfp4.h"
#include "hopper/convert/convert.h"
#include "hopper/launch/kernels.h"
#include "hopper/launch/scratch.h"
#include "hopper/launch/tensor_maps.h"
#include "hopper/plan/candidates.h"
#include "hopper/plan/tiers.h"

namespace nybl::hopper {
namespace {

using core::GemmProblem;
using core::Matrix;
using core::Storage;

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

/// What a GEMM knows of its layer.
struct InLayer {
  int previous_bytes = 0;  ///< What `run` gave for the first GEMM, if this is the second.
  const core::DispatchProblem* unsorted = nullptr;
};

class Gemm {
 public:
  Gemm(const GemmProblem& problem, Buffer workspace, const Launcher& launcher,
       const InLayer& layer = {})
      : problem_(problem),
        launcher_(launcher),
        layer_(layer),
        tiers_(tiers_of(problem)),
        scratch_(problem, tiers_.has_value(), workspace) {}

  /// Gives the shared memory that its last kernel takes of an SM.
  int run() const {
    const TierGate widest{scratch_.found, Tier::bf16};
    if (tiers_) find_tier_of_operands();
    if (tiers_ && has_quantized_x(problem_)) {
      run_folded();
      pack_weights(widest);
    } else {
      pack_weights({});
      if (tiers_) run_rounded();
    }
    return run_16_bit(widest);
  }

 private:
  GroupsInUse groups_in_use() const { return {problem_.grouped ? problem_.ends : core::Array{}}; }

  void find_tier_of_operands() const {
    launcher_.clear(scratch_.found, sizeof(Tier));
    if (has_quantized_x(problem_)) {
      find_tier(problem_.x, scratch_.folded[kX], {}, *tiers_, scratch_.found, launcher_);
    }
    for (int i = 0; i < matrix_count(problem_); ++i) {
      find_tier(weights(problem_, i), scratch_.folded[kW + i], groups_in_use(), *tiers_,
                scratch_.found, launcher_);
    }
  }

  core::Array folded_input(int which) const {
    const Folded& folded = scratch_.folded[which];
    return {folded.values, DType::u8, problem_.n() * folded.row_bytes, folded.row_bytes, 1};
  }

  void run_folded() const {
    fold(problem_.x, scratch_.folded[kX], {}, scratch_.found, launcher_);
    fold(problem_.w, scratch_.folded[kW], groups_in_use(), scratch_.found, launcher_);
    GemmParams params = common_params();
    for (const int which : {kX, kW}) params.inputs[which] = folded_input(which);
    for (const Tier tier : {Tier::int8, Tier::fp8}) {
      if (tier < tiers_->first || tier > tiers_->last) continue;
      params.gate = {scratch_.found, tier};
      launch(params, tier == Tier::int8 ? OperandKind::int8 : OperandKind::fp8,
             problem_.options.config);
    }
  }

  void run_rounded() const {
    GemmParams params = common_params();
    params.gate = {scratch_.found, Tier::fp8};
    round_to_fp8(problem_.x, scratch_.folded[kX], params.gate, launcher_);
    params.inputs[kX] = folded_input(kX);
    params.k = core::round_up(params.k, core::kBlockElements);  // A block's order is not that of k.
    launch(params, OperandKind::w4a8, problem_.options.config);
  }

  int run_16_bit(TierGate gate) const {
    GemmParams params = common_params();
    params.gate = gate;
    const OperandKind kind = kind_of(problem_);
    if (core::row_of(problem_.w.format).is_scaled && problem_.k() > 0) describe_scaled(params);
    Config config = problem_.options.config;
    // It named an 8-bit tile.
    if (tiers_ || !offers(kind, family_of(problem_), config)) config.tile_k.reset();

    int shared_bytes = 0;
    Matrix x = problem_.x;
    const std::int64_t pass = rows_per_pass(problem_);
    for (std::int64_t first = 0; first < problem_.m(); first += pass) {
      x.rows = std::min(pass, problem_.m() - first);
      if (first > 0) {
        params.out.data = static_cast<std::byte*>(params.out.data) +
                          pass * params.out.row_stride * core::byte_size(params.out.dtype);
      }
      params.m = static_cast<int>(x.rows);
      params.inputs[kX] = x.values;
      if (const int terms = bf16_terms(problem_); terms > 0) {
        params.log_x_terms = terms - 1;
        if (terms == 2) split_into_bf16(x, first, scratch_.wide_x, gate, launcher_);
        if (terms == 1) dequantize(x, scratch_.wide_x, gate, launcher_);
        params.inputs[kX] = core::read_only(scratch_.wide_x);
      }
      shared_bytes = launch(params, kind, config);
    }
    return shared_bytes;
  }

  /// Those that came unpacked.
  void pack_weights(TierGate gate) const {
    for (int i = 0; i < matrix_count(problem_); ++i) {
      if (scratch_.packed_tiles[i] == nullptr) continue;
      pack(weights(problem_, i), scratch_.packed_tiles[i], groups_in_use(), gate, launcher_);
    }
  }

  core::Array weight_input(int index) const {
    const Matrix& w = weights(problem_, index);
    if (w.storage == Storage::packed) return packed_array(w, w.values.data);
    return scratch_.packed_tiles[index] != nullptr ? packed_array(w, scratch_.packed_tiles[index])
                                                   : w.values;
  }

  GemmParams common_params() const {
    GemmParams params{};
    params.m = static_cast<int>(problem_.m());
    params.n = static_cast<int>(problem_.n());
    params.k = static_cast<int>(problem_.k());
    params.x_factors = scratch_.folded[kX].factors;
    for (int i = 0; i < matrix_count(problem_); ++i) {
      params.inputs[kW + i] = weight_input(i);
      params.w_factors[i] = scratch_.folded[kW + i].factors;
    }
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
    if (layer_.unsorted != nullptr) describe_pairs(*layer_.unsorted, params);
    return params;
  }

  void describe_scaled(GemmParams& params) const {
    if (problem_.w.format == core::Format::int4) {
      params.int4 = Int4Layout::of(problem_.w);
      return;
    }
    const std::int64_t factors = ScaledLayout(problem_.w).factors();
    for (int i = 0; i < matrix_count(problem_); ++i) {
      params.w_factors[i] = reinterpret_cast<const float*>(
          static_cast<const std::byte*>(params.inputs[kW + i].data) + factors);
    }
  }

  void describe_pairs(const core::DispatchProblem& pairs, GemmParams& params) const {
    const core::Choices& choices = pairs.choices;
    const bool is_first = layer_.previous_bytes == 0;
    params.pair_arrays = {choices.ids, choices.weights, choices.expert_map,
                          is_first ? pairs.sorted_row : nullptr};
    params.unsorted = {pairs.sorted_weights, choices.id_count,
                       static_cast<std::int16_t>(choices.top_k),
                       static_cast<std::int16_t>(pairs.x.rows)};
    if (is_first) params.x_token_mask = 0;
  }

  int launch(GemmParams& params, OperandKind kind, const Config& config) const {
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
                  config,
                  launcher_.sm_count()};
    if (params.k_blocks > 0) find_load_paths(params, kind, family);
    work.is_ragged = problem_.grouped;
    if (params.unsorted.tokens > 0) work.tokens = params.unsorted.tokens * params.unsorted.top_k;
    work.has_transposed_operand =
        params.x_path == LoadPath::mn_major || params.w_path == LoadPath::mn_major;
    work.previous_bytes = tiers_ ? 0 : layer_.previous_bytes;
    const GemmLaunch gemm(work, launcher_);
    const Plan& chosen = gemm.plan();
    if (params.k_blocks > 0 && launcher_.dry_run() == nullptr) {
      map_activations(params, chosen);
      if (!is_packed(kind)) map_weights(params, chosen.tile);
    }
    // An expert layer's second GEMM starts only once its first has waited for the sort.
    params.schedules_early = !problem_.grouped || layer_.previous_bytes > 0;
    params.prefetches_maps = params.k_blocks > 0 && params.x_path != LoadPath::non_tma &&
                             params.w_path != LoadPath::non_tma;
    const bool prefetches = params.prefetches_maps && params.schedules_early && !tiers_ &&
                            scratch_.packed_tiles[0] == nullptr;
    params.prefetch_k_blocks = prefetches ? chosen.prefetch_k_blocks : 0;
    params.weights_are_settled = prefetches && layer_.previous_bytes > 0;
    gemm.launch(params);
    return chosen.blocks_per_sm * chosen.shared_bytes;
  }

  const GemmProblem& problem_;
  const Launcher& launcher_;
  InLayer layer_;
  std::optional<TierRange> tiers_;
  Scratch scratch_;
};

}  // namespace

std::size_t gemm_workspace(const GemmProblem& problem) {
  return Scratch(problem, tiers_of(problem).has_value(), {}).bytes;
}

void run_gemm(const GemmProblem& problem, Buffer workspace, const Launcher& launcher) {
  Gemm(problem, workspace, launcher).run();
}

void run_block(const core::BlockSteps& steps, const Launcher& launcher,
               const core::DispatchProblem* unsorted) {
  const int first_bytes =
      steps.up.has_output() ? Gemm(steps.up, steps.scratch, launcher, {0, unsorted}).run() : 0;
  Gemm(steps.down, steps.scratch, launcher, {first_bytes, unsorted}).run();
}

}  // namespace nybl::hopper
