#include "hopper/launch/gemm.h"

#include <algorithm>
#include <type_traits>

#include "formats/mxfp4.h"
#include "hopper/launch/gemm_call.h"
#include "hopper/launch/tensor_maps.h"
#include "hopper/moe/moe.h"
#include "hopper/plan/candidates.h"

namespace nybl::hopper {
namespace {

using core::GemmProblem;
using core::Matrix;
using core::Storage;

/// The part of an array from this row and column on.
template <class Void>
core::BasicArray<Void> moved(core::BasicArray<Void> array, std::int64_t row, std::int64_t col) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
  if (array.data == nullptr) return array;
  array.data =
      static_cast<Byte*>(array.data) + array.offset(0, row, col) * core::byte_size(array.dtype);
  return array;
}

/// Gathering in the producer rules out multicast, and is done again for every tile of features.
bool gathers_first(const GemmProblem& problem, OperandKind kind) {
  constexpr std::int64_t kManyFeatures = 2048, kManyRows = 192;
  return (problem.n() >= kManyFeatures && problem.m() >= kManyRows * problem.w.groups) ||
         !offers_gathering(kind, problem.options.config);
}

/// The passes that prepare a GEMM's operands, and the tiers that may multiply them.
class Gemm {
 public:
  Gemm(const GemmProblem& problem, Buffer workspace, const Launcher& launcher, const InLayer& layer)
      : problem_(problem),
        launcher_(launcher),
        pairs_(layer.pairs),
        scratch_(problem, workspace),
        call_(problem, scratch_, launcher, layer) {}

  Launched run() {
    if (pairs_ != nullptr && !problem_.gated) {
      gather(*pairs_, {}, launcher_);
      pairs_ = nullptr;
    }
    if (reads_plain_weights(problem_)) return run_plain();
    if (!scratch_.tiers) {
      pack_weights({});
      return run_16_bit({});
    }
    const Tiers& tiers = *scratch_.tiers;
    if (has_quantized_x(problem_)) return tiers.divides_rows ? run_divided() : run_folded(tiers);
    pack_weights({});
    if (tiers.kind == OperandKind::w8a8) return run_rounded(tiers.kind, {});
    const int* span = span_of_packed_weights();
    if (tiers.kind == OperandKind::w4a8) {
      run_rounded(tiers.kind, {span, 0, tiers.span});
    } else {
      call_.launch(with_x_as_it_is(tiers.kind, {span, 0, tiers.span}), tiers.kind);
    }
    return run_16_bit({span, tiers.span + 1});
  }

 private:
  GroupsInUse groups_in_use() const { return {problem_.grouped ? problem_.ends : core::Array{}}; }

  /// Those that came unpacked.
  void pack_weights(TierGate gate) const {
    for (int i = 0; i < matrix_count(problem_); ++i) {
      if (scratch_.packed_tiles[i] == nullptr) continue;
      pack(weights(problem_, i), scratch_.packed_tiles[i], groups_in_use(), gate, launcher_);
    }
  }

  Launched run_plain() const {
    interleave(problem_.x, scratch_.packed_tiles[0], launcher_);
    GemmParams params = call_.params({});
    params.inputs[kX] = {scratch_.packed_tiles[0], DType::bf16, 0, problem_.k(), 1};
    params.inputs[kW] = problem_.w.values;
    params.inputs[kPlainScales] = problem_.w.scales;
    return call_.launch(params, OperandKind::mxfp4_plain);
  }

  const int* span_of_packed_weights() const {
    Spans spans[2];
    for (int i = 0; i < matrix_count(problem_); ++i) {
      if (std::byte* tiles = scratch_.packed_tiles[i]) {
        measure_packed(weights(problem_, i), tiles, groups_in_use(), launcher_);
      }
      spans[i] = packed_spans(weights(problem_, i), call_.weight_input(i).data);
    }
    if (!problem_.grouped && !problem_.gated) return spans[0].widest;
    find_widest(spans[0], spans[matrix_count(problem_) - 1], static_cast<int>(problem_.w.groups),
                groups_in_use(), scratch_.span, launcher_);
    return scratch_.span;
  }

  /// Leaves their widest in `scratch_.span`.
  Spans measure_weights(int enough) const {
    const Matrix& w = problem_.w;
    if (w.storage == Storage::packed) {
      const Spans spans = packed_spans(w, w.values.data);
      find_widest(spans, spans, static_cast<int>(w.groups), groups_in_use(), scratch_.span,
                  launcher_);
      return spans;
    }
    launcher_.clear(scratch_.span, sizeof(int));
    const Spans spans{scratch_.folded[kW].factors, w.rows, scratch_.span};
    measure_spans(w, spans, groups_in_use(), enough, launcher_);
    return spans;
  }

  core::Array folded_input(int which) const {
    const Folded& folded = scratch_.folded[which];
    return {folded.values, DType::u8, problem_.n() * folded.row_bytes, folded.row_bytes, 1};
  }

  GemmParams folded_params(TierGate gate) const {
    GemmParams params = call_.params(gate);
    for (const int which : {kX, kW}) params.inputs[which] = folded_input(which);
    params.x_factors = scratch_.folded[kX].factors;
    params.w_factors[0] = scratch_.folded[kW].factors;
    return params;
  }

  /// MXFP4 on both sides, in the tier of the widest row.
  Launched run_folded(const Tiers& tiers) const {
    const Spans w = measure_weights(tiers.span);
    const Spans x{scratch_.x_factors, 0, scratch_.span};
    measure_spans(problem_.x, x, {}, tiers.span, launcher_);
    const TierGate either{scratch_.span, 0, tiers.span};
    const TierGate int8{scratch_.span, 0, tiers.int8_span};
    const TierGate fp8{scratch_.span, tiers.int8_span + 1, tiers.span};
    fold(problem_.x, x, scratch_.folded[kX], {}, {}, either, int8, launcher_);
    fold(problem_.w, w, scratch_.folded[kW], groups_in_use(), {}, either, int8, launcher_);
    if (int8.lowest <= int8.highest) call_.launch(folded_params(int8), OperandKind::int8);
    if (fp8.lowest <= fp8.highest) call_.launch(folded_params(fp8), OperandKind::fp8);
    const TierGate bf16{scratch_.span, tiers.span + 1};
    pack_weights(bf16);
    return run_16_bit(bf16);
  }

  /// The same, but each row of x in its own tier: real operands always have some wide rows.
  Launched run_divided() const {
    const Spans x{.factors = scratch_.x_factors, .of_rows = scratch_.row_spans[kX]};
    Spans w{.factors = scratch_.folded[kW].factors, .of_rows = scratch_.row_spans[kW]};
    if (problem_.w.storage == Storage::packed) {
      w = packed_spans(problem_.w, problem_.w.values.data);
    } else {
      measure_spans(problem_.w, w, {}, kInt8Span, launcher_);
    }
    measure_spans(problem_.x, x, {}, kInt8Span, launcher_);
    divide_rows(x, static_cast<int>(problem_.m()), w, static_cast<int>(problem_.n()),
                scratch_.row_tiers, launcher_);
    const RowList narrow = scratch_.row_tiers.narrow_x;
    const RowList wide = scratch_.row_tiers.wide_x;
    fold(problem_.x, x, scratch_.folded[kX], {}, narrow, {narrow.count, 1}, {}, launcher_);
    fold(problem_.w, w, scratch_.folded[kW], {}, {}, {narrow.count, 1}, {}, launcher_);
    GemmParams params = folded_params({});
    launch_on_rows(params, OperandKind::int8, narrow);
    redo_wide_columns(problem_, scratch_.folded[kX], scratch_.row_tiers, launcher_);
    pack_weights({wide.count, 1});
    dequantize(problem_.x, scratch_.wide_x, wide, {wide.count, 1}, launcher_);
    params = call_.params({});
    params.inputs[kX] = core::read_only(scratch_.wide_x);
    return launch_on_rows(params, OperandKind::mxfp4, wide);
  }

  /// Rows that go back to their places store slowly, so a list of all rows has a launch of its own.
  Launched launch_on_rows(GemmParams& params, OperandKind kind, RowList list) const {
    params.gate = {list.count, params.m};
    call_.launch(params, kind);
    params.gate = {list.count, 1, params.m - 1};
    params.ends = {list.count, DType::i32};
    params.out_rows = list.rows;
    return call_.launch(params, kind);
  }

  /// A layer's tokens are rounded once, and not once for each choice.
  Launched run_rounded(OperandKind kind, TierGate gate) const {
    const bool spreads = pairs_ != nullptr && gathers_first(problem_, kind);
    round_to_fp8(pairs_ != nullptr ? pairs_->x : problem_.x, pairs_, spreads, scratch_.folded[kX],
                 gate, launcher_);
    GemmParams params = call_.params(gate);
    params.inputs[kX] = folded_input(kX);
    params.x_factors = scratch_.folded[kX].factors;
    if (pairs_ != nullptr && !spreads) params.x_rows = pairs_->sorted_tokens;
    params.k = core::round_up(params.k, core::kBlockElements);  // A block's order is not that of k.
    return call_.launch(params, kind);
  }

  GemmParams with_x_as_it_is(OperandKind kind, TierGate gate) const {
    GemmParams params = call_.params(gate);
    if (pairs_ == nullptr) return params;
    const auto has_tma = [&](int which) {
      return is_packed(kind) || load_path_for(params.inputs[which], params.groups, params.n,
                                              params.k, 2) == LoadPath::k_major;
    };
    if (can_gather(pairs_->x) && has_tma(kW) && has_tma(kUp) && !gathers_first(problem_, kind)) {
      params.inputs[kX] = pairs_->x.values;
      params.x_rows = pairs_->sorted_tokens;
    } else {
      gather(*pairs_, gate, launcher_);
    }
    return params;
  }

  Launched run_16_bit(TierGate gate) const {
    const int terms = bf16_terms(problem_);
    const OperandKind kind = kind_of(problem_);
    if (terms == 0) return call_.launch(with_x_as_it_is(kind, gate), kind);
    if (pairs_ != nullptr) gather(*pairs_, gate, launcher_);
    GemmParams params = call_.params(gate);
    params.inputs[kX] = core::read_only(scratch_.wide_x);
    params.log_x_terms = terms - 1;
    Launched last;
    Matrix x = problem_.x;
    const std::int64_t pass = rows_per_pass(problem_);
    for (std::int64_t first = 0; first < problem_.m(); first += pass) {
      x.rows = std::min(pass, problem_.m() - first);
      params.m = static_cast<int>(x.rows);
      params.out = moved(problem_.out, first, 0);
      if (terms == 2) split_into_bf16(x, first, scratch_.wide_x, gate, launcher_);
      if (terms == 1) dequantize(x, scratch_.wide_x, {}, gate, launcher_);
      last = call_.launch(params, kind);
    }
    return last;
  }

  const GemmProblem& problem_;
  const Launcher& launcher_;
  const core::DispatchProblem* pairs_;
  Scratch scratch_;
  GemmCall call_;
};

/// How many rows of weights to pack at a time, or 0. Without TMA each tile of tokens would copy
/// them anew, element by element.
std::int64_t rows_to_realign(const GemmProblem& p) {
  constexpr std::int64_t kFewestTokens = 64, kTileRows = 256;
  const auto lacks_tma = [&](const Matrix& w) {
    return w.storage == Storage::strided &&
           load_path_for(w.values, 1, w.rows, w.cols, 2) == LoadPath::non_tma;
  };
  if (p.m() < kFewestTokens || p.k() == 0 || p.grouped || is_packed(kind_of(p)) ||
      p.options.config != Config{} || !(lacks_tma(p.w) || (p.gated && lacks_tma(p.up)))) {
    return 0;
  }
  const std::int64_t row_bytes = 2 * packed_array(p.w, nullptr).row_stride * matrix_count(p);
  const std::int64_t most = std::int64_t{kPartialBytes} / row_bytes / kTileRows * kTileRows;
  return most == 0 ? 0
                   : core::round_up(core::ceil_div(p.n(), core::ceil_div(p.n(), most)), kTileRows);
}

/// A workspace's size does not depend on strides, so these weights borrow the room of split-K.
Launched run_realigned(const GemmProblem& whole, std::int64_t rows, Buffer workspace,
                       const Launcher& launcher) {
  Launched last;
  for (std::int64_t first = 0; first < whole.n(); first += rows) {
    GemmProblem part = whole;
    part.options.config.split_k = 1;
    part.out = moved(whole.out, 0, first);
    part.bias = moved(whole.bias, 0, first);
    part.up_bias = moved(whole.up_bias, 0, first);
    auto* room = reinterpret_cast<std::byte*>(Scratch(whole, workspace).split.partials);
    for (int i = 0; i < matrix_count(whole); ++i) {
      Matrix& w = i == 0 ? part.w : part.up;
      if (w.storage == Storage::packed) w.values = packed_array(w, w.values.data);
      w.values = moved(w.values, first, 0);
      w.rows = std::min(rows, whole.n() - first);
      pack(w, room, {}, {}, launcher);
      w.storage = Storage::packed;
      w.values.data = room;
      room += packed_size(w);
    }
    last = Gemm(part, workspace, launcher, {}).run();
  }
  return last;
}

Launched run(const GemmProblem& problem, Buffer workspace, const Launcher& launcher,
             const InLayer& layer) {
  const std::int64_t rows = rows_to_realign(problem);
  return rows > 0 ? run_realigned(problem, rows, workspace, launcher)
                  : Gemm(problem, workspace, launcher, layer).run();
}

}  // namespace

std::size_t gemm_workspace(const GemmProblem& problem) { return Scratch(problem, {}).bytes; }

void run_gemm(const GemmProblem& problem, Buffer workspace, const Launcher& launcher) {
  run(problem, workspace, launcher, {});
}

void run_block(const core::BlockSteps& steps, const Launcher& launcher,
               const core::DispatchProblem* pairs, Progress* progress) {
  InLayer first{.pairs = pairs}, second;
  if (pairs != nullptr) {
    first.progress = progress;
    second.progress = progress == nullptr ? nullptr : progress + 1;  // A dry run has no memory.
  }
  if (steps.up.has_output()) second.first = run(steps.up, steps.scratch, launcher, first);
  run(steps.down, steps.scratch, launcher, second);
}

}  // namespace nybl::hopper
