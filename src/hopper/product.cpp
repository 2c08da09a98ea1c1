#include "hopper/product.h"

#include <algorithm>
#include <optional>
#include <random>

#include "core/arena.h"
#include "core/mxfp4.h"
#include "hopper/convert/convert.h"
#include "hopper/fold_packed.h"
#include "hopper/gemm/launch.h"

namespace nybl::hopper {
namespace {

using core::Arena;
using core::GemmProblem;
using core::Matrix;
using core::Storage;

Family family_of(const GemmProblem& problem) {
  return problem.gated ? Family::gated : Family::linear;
}

Format format_of(const Matrix& w) {
  return w.dtype == DType::mxfp4 ? Format::mxfp4
         : w.dtype == DType::f16 ? Format::f16
                                 : Format::bf16;
}

int matrix_count(const GemmProblem& problem) { return problem.gated ? 2 : 1; }
const Matrix& weights(const GemmProblem& problem, int index) {
  return index == 0 ? problem.w : problem.up;
}

Format eight_bit_format(const GemmProblem& problem) {
  return problem.x.dtype == DType::mxfp4 ? Format::fp8 : Format::w4a8;
}

/// MXFP4 on both sides is folded into the workspace.
std::optional<TierRange> tiers_for_folding(const GemmProblem& problem) {
  // An INT8 product is at most 96², and a sum must stay within 31 bits.
  constexpr std::int64_t kMaxInt8K = 233'000;
  constexpr std::int64_t kMinFeatures = 256;
  // Unpacked weights take a pass through the workspace on the other path too.
  const std::int64_t min_rows = problem.w.storage == Storage::packed ? 768 : 256;
  const Tier narrowest = problem.k() <= kMaxInt8K ? Tier::int8 : Tier::fp8;
  const Tier widest = problem.options.precision == Precision::fast ? Tier::fp8 : Tier::int8;
  if (problem.n() < kMinFeatures || problem.m() < min_rows * problem.w.groups ||
      narrowest > widest) {
    return std::nullopt;
  }
  return TierRange{narrowest, widest};
}

/// Float activations need a pass of their own, and the extra launches need a product to hide in.
std::optional<TierRange> tiers_for_rounding(const GemmProblem& problem) {
  constexpr std::int64_t kMinRows = 256, kMinFeatures = 1536;
  constexpr double kMinWork = 2e10;
  // FP8 tensor cores drop addends far below the sum, and these kernels have no room for a second.
  constexpr std::int64_t kMaxK = 16384;
  const std::int64_t features = problem.n() * matrix_count(problem);
  const double work =
      static_cast<double>(problem.m() * features) * static_cast<double>(problem.k());
  if (problem.options.precision != Precision::fast || problem.k() > kMaxK ||
      problem.m() < kMinRows * problem.w.groups || features < kMinFeatures || work < kMinWork) {
    return std::nullopt;
  }
  return TierRange{Tier::fp8, Tier::fp8, kTopLevel};
}

/// The 8-bit tiers that a product may use, if they pay.
std::optional<TierRange> tiers_of(const GemmProblem& problem) {
  if (problem.w.dtype != DType::mxfp4 || problem.options.batch_invariant || problem.k() == 0) {
    return std::nullopt;
  }
  const auto tiers =
      problem.x.dtype == DType::mxfp4 ? tiers_for_folding(problem) : tiers_for_rounding(problem);
  const bool offered =
      tiers && offers(eight_bit_format(problem), family_of(problem), problem.options.config);
  return offered ? tiers : std::nullopt;
}

/// A listed Config must serve under `batch_invariant` too, where its tile runs in 16 bits.
bool lists_8_bit_configs(GemmProblem problem) {
  problem.options.batch_invariant = false;
  return tiers_of(problem).has_value();
}

/// FP16 activations take twice their room as two BF16 terms, so a large product goes in two halves.
std::int64_t rows_per_pass(const GemmProblem& problem) {
  constexpr std::int64_t kSpareElements = 16 << 20;
  const bool halves = problem.x.dtype == DType::f16 && problem.w.dtype == DType::mxfp4 &&
                      !problem.grouped && problem.m() * problem.k() > kSpareElements;
  return halves ? core::ceil_div(problem.m(), 2) : problem.m();
}

/// The parts of the workspace. Only one tier runs, so the tiers' operands share their room.
struct Scratch {
  SplitScratch split;
  Tier* found = nullptr;
  core::MutableArray wide_x{};  ///< MXFP4 as BF16, or FP16 as two BF16 terms.
  std::byte* patches[2] = {};   ///< Weights that came unpacked.
  Folded folded[3] = {};        ///< Indexed by kX, kW, kUp.
  std::size_t bytes = 0;

  Scratch(const GemmProblem& problem, bool has_tiers, Buffer workspace) {
    Arena arena(workspace);
    split.sums = arena.take<float>(kPartialSumBytes / sizeof(float));
    split.flags = arena.take<std::uint64_t>(std::size_t{kMaxBlocks} * kFlagsPerBlock);
    if (has_tiers) take_factors(problem, arena);
    const bool every_tier_packs = problem.x.dtype != DType::mxfp4;
    if (every_tier_packs) take_patches(problem, arena);
    Arena shared = arena;
    if (has_tiers) take_folded(problem, shared);
    take_wide(problem, arena);
    if (!every_tier_packs) take_patches(problem, arena);
    bytes = std::max(arena.size(), shared.size());
  }

 private:
  void take_factors(const GemmProblem& problem, Arena& arena) {
    found = arena.take<Tier>(1);
    folded[kX].factors = arena.take<float>(problem.m());
    for (int i = 0; i < matrix_count(problem); ++i) {
      folded[kW + i].factors = arena.take<float>(problem.w.groups * problem.n());
    }
  }

  void take_folded(const GemmProblem& problem, Arena& arena) {
    const std::int64_t row_bytes = padded_row(problem.k());
    for (int i = kX; i <= (problem.x.dtype == DType::mxfp4 ? kW : kX); ++i) {
      const std::int64_t rows = i == kX ? problem.m() : problem.w.groups * problem.n();
      folded[i].values = arena.take<std::uint8_t>(rows * row_bytes);
      folded[i].row_bytes = row_bytes;
    }
  }

  void take_wide(const GemmProblem& problem, Arena& arena) {
    if (problem.w.dtype != DType::mxfp4 || problem.x.dtype == DType::bf16) return;
    const std::int64_t row = core::round_up(problem.k(), 8);
    const std::int64_t term = rows_per_pass(problem) * row;
    const int terms = problem.x.dtype == DType::f16 ? 2 : 1;
    wide_x = {arena.take<std::uint16_t>(terms * term), DType::bf16, term, row, 1};
  }

  void take_patches(const GemmProblem& problem, Arena& arena) {
    for (int i = 0; i < matrix_count(problem); ++i) {
      const Matrix& w = weights(problem, i);
      if (w.dtype == DType::mxfp4 && w.storage != Storage::packed) {
        patches[i] = arena.take(packed_bytes(w));
      }
    }
  }

  /// Whole cache lines where that costs little: a chunk that straddles two takes two requests.
  static std::int64_t padded_row(std::int64_t bytes) {
    return core::round_up(bytes, bytes > 128 ? 128 : 32);
  }
};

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
    if (params.chunks > 0) find_routes(params, format);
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

  void find_routes(GemmParams& params, Format format) const {
    const auto route = [&](int which, int groups, int rows) {
      const core::Array& array = params.inputs[which];
      return route_for(array, groups, rows, params.k, core::byte_size(array.dtype));
    };
    params.x_route = route(kX, 1 << params.log_x_terms, params.m);
    if (has_patches(format)) return;
    params.w_route = route(kW, params.groups, params.n);
    if (problem_.gated && route(kUp, params.groups, params.n) != params.w_route) {
      params.w_route = Route::by_hand;
    }
  }

  void map_activations(GemmParams& params, const Plan& plan) const {
    const TileLayout& tile = plan.tile;
    const core::Array& x = params.inputs[kX];
    const int terms = 1 << params.log_x_terms;
    // An MN-major box must start at a multiple of 8, which a group may not.
    if (params.x_route == Route::mn_major && (!tile.loads_transposed_x() || problem_.grouped)) {
      params.x_route = Route::by_hand;
    }
    if (params.x_route == Route::by_hand) return;
    const auto map = [&](int box_lines) {
      return make_tensor_map(x, params.x_route, terms, params.m, params.k, box_lines);
    };
    const bool k_major = params.x_route == Route::k_major;
    params.x_box_rows = std::min(tile.token_step, params.m);
    params.maps[kX] = map(k_major ? params.x_box_rows : kSlabRows);
    const bool has_last_box = k_major && !problem_.grouped && params.m > tile.token_step;
    params.last_x_box_rows =
        has_last_box ? ((params.m - 1) % plan.share(params.m) + 1) % tile.token_step : 0;
    if (params.last_x_box_rows > 0) params.maps[kLastX] = map(params.last_x_box_rows);
  }

  void map_weights(GemmParams& params, const TileLayout& tile) const {
    if (params.w_route == Route::mn_major && !tile.loads_transposed_w()) {
      params.w_route = Route::by_hand;
    }
    if (params.w_route == Route::by_hand) return;
    for (int i = 0; i < matrix_count(problem_); ++i) {
      params.maps[kW + i] = make_tensor_map(params.inputs[kW + i], params.w_route, params.groups,
                                            params.n, params.k, std::min(tile.features, kSlabRows));
    }
  }

  const GemmProblem& problem_;
  const Launcher& launcher_;
  std::optional<TierRange> tiers_;
  Scratch scratch_;
};

}  // namespace

core::MutableArray packed_16_bit_layout(const Matrix& w, const void* storage) {
  const std::int64_t row = core::round_up(w.cols, kChunkBytes / 2);
  return {const_cast<void*>(storage), w.dtype, w.rows * row, row, 1};
}

std::size_t packed_bytes(const Matrix& w) {
  return w.dtype == DType::mxfp4 ? PatchGrid(w.rows, w.cols).offset(w.groups, 0, 0)
                                 : w.groups * packed_16_bit_layout(w, nullptr).group_stride * 2;
}

std::vector<Config> product_configs(const GemmProblem& problem) {
  std::vector<Config> all = configs(format_of(problem.w), family_of(problem));
  if (lists_8_bit_configs(problem)) {
    for (const Config& config : configs(eight_bit_format(problem), family_of(problem))) {
      if (std::ranges::find(all, config) == all.end()) all.push_back(config);
    }
  }
  return all;
}

bool product_offers(const GemmProblem& problem, const Config& wanted) {
  const Family family = family_of(problem);
  return offers(format_of(problem.w), family, wanted) ||
         (lists_8_bit_configs(problem) && offers(eight_bit_format(problem), family, wanted));
}

std::size_t product_workspace(const GemmProblem& problem) {
  return Scratch(problem, tiers_of(problem).has_value(), {}).bytes;
}

void run_product(const GemmProblem& problem, Buffer workspace, const Launcher& launcher) {
  Product(problem, workspace, launcher).run();
}

}  // namespace nybl::hopper
