#include "hopper/product.h"

#include <algorithm>
#include <optional>
#include <random>

#include "formats/mxfp4.h"
#include "hopper/convert/convert.h"
#include "hopper/formats.h"
#include "hopper/gemm/candidates.h"
#include "hopper/gemm/launch.h"
#include "hopper/gemm/tensor_maps.h"
#include "hopper/packed_size.h"
#include "hopper/scratch.h"

namespace nybl::hopper {
namespace {

using core::GemmProblem;
using core::Matrix;
using core::Storage;

std::uint64_t random_flag() {
  thread_local std::mt19937_64 engine(std::random_device{}());
  return engine() | 1;
}

class Product {
 public:
  Product(const GemmProblem& problem, Buffer workspace, const Launcher& launcher)
      : problem_(problem),
        launcher_(launcher),
        tiers_(tiers_of(problem)),
        scratch_(problem, tiers_.has_value(), workspace) {}

  void run() const {
    const TierGate widest{scratch_.found, Tier::bf16};
    if (tiers_) find_tier_of_operands();
    if (tiers_ && problem_.x.dtype == DType::mxfp4) {
      run_folded();
      pack_weights(widest);
    } else {
      pack_weights({});
      if (tiers_) run_rounded();
    }
    run_16_bit(widest);
  }

 private:
  GroupsInUse groups_in_use() const { return {problem_.grouped ? problem_.ends : core::Array{}}; }

  void find_tier_of_operands() const {
    check(cudaMemsetAsync(scratch_.found, 0, sizeof(Tier), launcher_.stream()), "clear a flag");
    if (problem_.x.dtype == DType::mxfp4) {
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
      launch(params, tier == Tier::int8 ? Format::int8 : Format::fp8, problem_.options.config);
    }
  }

  void run_rounded() const {
    GemmParams params = common_params();
    params.gate = {scratch_.found, Tier::fp8};
    round_to_fp8(problem_.x, scratch_.folded[kX], params.gate, launcher_);
    params.inputs[kX] = folded_input(kX);
    params.k = core::round_up(params.k, core::kBlockElements);  // A block's order is not that of k.
    launch(params, Format::w4a8, problem_.options.config);
  }

  void run_16_bit(TierGate gate) const {
    GemmParams params = common_params();
    params.gate = gate;
    const Format format = format_of(problem_.w);
    Config config = problem_.options.config;
    // It named an 8-bit tile.
    if (tiers_ || !offers(format, family_of(problem_), config)) config.tile_k.reset();

    Matrix x = problem_.x;
    const std::int64_t pass = rows_per_pass(problem_);
    for (std::int64_t first = 0; first < problem_.m(); first += pass) {
      x.rows = std::min(pass, problem_.m() - first);
      if (first > 0) {
        x.values.data =
            static_cast<const std::uint16_t*>(x.values.data) + pass * x.values.row_stride;
        params.out.data = static_cast<std::byte*>(params.out.data) +
                          pass * params.out.row_stride * core::byte_size(params.out.dtype);
      }
      params.m = static_cast<int>(x.rows);
      params.inputs[kX] = x.values;
      if (format == Format::mxfp4 && x.dtype != DType::bf16) {
        params.log_x_terms = x.dtype == DType::f16 ? 1 : 0;
        (x.dtype == DType::f16 ? split_into_bf16 : dequantize)(x, scratch_.wide_x, gate, launcher_);
        params.inputs[kX] = read_only(scratch_.wide_x);
      }
      launch(params, format, config);
    }
  }

  /// Those that came unpacked.
  void pack_weights(TierGate gate) const {
    for (int i = 0; i < matrix_count(problem_); ++i) {
      if (scratch_.patches[i] == nullptr) continue;
      pack_mxfp4(weights(problem_, i), scratch_.patches[i], groups_in_use(), gate, launcher_);
    }
  }

  core::Array weight_input(int index) const {
    const Matrix& w = weights(problem_, index);
    const bool packed = w.storage == Storage::packed;
    if (w.dtype != DType::mxfp4) {
      return packed ? read_only(packed_16_bit_layout(w, w.values.data)) : w.values;
    }
    const PatchGrid grid(w.rows, w.cols);
    return {packed ? w.values.data : scratch_.patches[index], DType::u8, grid.offset(1, 0, 0),
            grid.offset(0, 1, 0), 1};
  }

  GemmParams common_params() const {
    GemmParams params;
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
    params.activation = problem_.activation;
    params.out = problem_.out;
    return params;
  }

  void launch(GemmParams& params, Format format, const Config& config) const {
    const Family family = family_of(problem_);
    params.chunks = static_cast<int>(core::ceil_div(problem_.k(), chunk_elements(format)))
                    << params.log_x_terms;
    Workload work{format,
                  family,
                  params.m,
                  params.n,
                  params.chunks,
                  params.groups,
                  problem_.options.batch_invariant,
                  config,
                  launcher_.sm_count()};
    if (params.chunks > 0) find_routes(params, format, family);
    work.is_ragged = problem_.grouped;
    work.has_transposed_operand =
        params.x_route == Route::mn_major || params.w_route == Route::mn_major;
    work.gated_bytes = gated_bytes(work);
    const Plan chosen = plan(work);
    if (params.chunks > 0) {
      map_activations(params, chosen);
      if (!has_patches(format)) map_weights(params, chosen.tile);
    }
    // An expert layer's second product starts only once its first has waited for the sort.
    params.schedules_early = !problem_.grouped || problem_.follows_gated;
    params.prefetches_maps =
        params.chunks > 0 && params.x_route != Route::by_hand && params.w_route != Route::by_hand;
    const bool prefetches = params.prefetches_maps && params.schedules_early && !tiers_ &&
                            scratch_.patches[0] == nullptr;
    params.prefetch_chunks = prefetches ? chosen.prefetch_chunks : 0;
    params.weights_are_settled = prefetches && problem_.follows_gated;
    launch_gemm(params, format, family, chosen, launcher_);
  }

  /// A guess, since the gated product may have had another type or Config.
  int gated_bytes(Workload work) const {
    if (!problem_.follows_gated || tiers_) return 0;
    work.family = Family::gated;
    work.features = problem_.k();
    work.chunks = static_cast<int>(core::ceil_div(problem_.n(), chunk_elements(work.format)));
    if (!offers(work.format, work.family, work.wanted)) work.wanted = {};
    const Plan gated = plan(work);
    return gated.blocks_per_sm * gated.shared_bytes;
  }

  const GemmProblem& problem_;
  const Launcher& launcher_;
  std::optional<TierRange> tiers_;
  Scratch scratch_;
};

}  // namespace

std::size_t product_workspace(const GemmProblem& problem) {
  return Scratch(problem, tiers_of(problem).has_value(), {}).bytes;
}

void run_product(const GemmProblem& problem, Buffer workspace, const Launcher& launcher) {
  Product(problem, workspace, launcher).run();
}

}  // namespace nybl::hopper
