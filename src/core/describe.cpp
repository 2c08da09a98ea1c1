#include "core/describe.h"

#include <cmath>
#include <utility>
#include <variant>

#include "core/text.h"

namespace nybl::core {
namespace {

constexpr Types kAnyOperand = kFloats.with_quantized();

constexpr Types kAnyActivations = [] {
  Types types{};
  for (const FormatRow& row : kFormats) {
    if (row.serves_as_x) types = types.with(row.dtype);
  }
  return types;
}();

DType type_of(const Matrix& matrix) { return row_of(matrix.format).dtype; }

/// Float activations meet their own type or a quantised one, and quantised ones only their own.
Types weights_for(const Matrix& x) {
  const Types own{type_of(x)};
  return row_of(x.format).is_quantized() ? own : own.with_quantized();
}

void expect_multipliable(const Arguments& check, Name name, DType dtype) {
  if (dtype == DType::f32 && check.device().type != DeviceType::cpu) {
    check.fail(name, concat("a 16-bit type on ", check.device()), "f32, which is for the cpu only");
  }
}

void expect_unpacked(const Arguments& check, Name name, const Operand& operand) {
  if (std::holds_alternative<Packed>(operand)) {
    check.fail(name, "a tensor or a plain quantised operand", "packed weights");
  }
}

const Options& checked(const Arguments& check, const Options& options) {
  check.expect_known("precision", options.precision, Precision::fast);
  return options;
}

Matrix activations(Arguments& check, const Operand& x, Types types, const Shape& shape) {
  expect_unpacked(check, "x", x);
  const Matrix result = check.matrix("x", x, types, shape);
  expect_multipliable(check, "x", type_of(result));
  return result;
}

/// Scales that change both from row to row and along K are for activations alone.
Matrix weights(Arguments& check, Name name, const Operand& w, Types types, const Shape& shape) {
  const Matrix result = check.matrix(name, w, types, shape);
  const auto [rows, cols] = result.scaling.block;
  if (result.format == Format::fp8 && rows % 32 != 0 && rows < result.rows &&
      (rows != 1 || cols < result.cols)) {
    check.fail(name, "FP8 weights in blocks of one whole row, or of all rows or a multiple of 32",
               text(result.scaling));
  }
  return result;
}

Array bias(Arguments& check, Name name, const std::optional<Tensor>& tensor,
           const std::optional<Dim>& experts, const Dim& features) {
  if (!tensor) return {};
  const Array array = check.input(name, *tensor, kFloats, {experts, {features}});
  return {array.data, array.dtype, array.row_stride, 0, array.col_stride};
}

/// The dimension that `weights` fixed, if the operation has experts.
std::optional<Dim> experts_of(const Matrix& weights, bool grouped) {
  return grouped ? std::optional(Dim{"E", weights.groups}) : std::nullopt;
}

template <class Args>
GemmProblem product(Arguments& check, const Args& args, const Options& options, bool grouped) {
  const char* const rows = grouped ? "T" : "M";
  GemmProblem p{.grouped = grouped, .options = checked(check, options)};
  p.x = activations(check, args.x, kAnyActivations, {{rows}, {"K"}});
  p.w = weights(check, "w", args.w, weights_for(p.x),
                {grouped ? std::optional(kAnyExperts) : std::nullopt, {{"N"}, {"K", p.x.cols}}});
  p.bias = bias(check, "bias", args.bias, experts_of(p.w, grouped), {"N", p.n()});
  p.out = check.float_output("out", args.out, {{rows, p.m()}, {"N", p.n()}});
  return p;
}

Activation checked(const Arguments& check, const Activation& activation, bool gated) {
  const auto [alpha, limit, up_offset, kind, gate_cap, up_cap] = activation;
  check.expect_known("activation", kind, ActivationKind::swiglustep);
  if (!std::isfinite(alpha)) check.fail("alpha", "a finite number", text(alpha));
  if (alpha != 1 && kind != ActivationKind::silu && kind != ActivationKind::swiglustep) {
    check.fail("alpha", "1, as only silu and swiglustep have one", text(alpha));
  }
  if (!(limit > 0)) {
    check.fail("limit", "more than 0 (for no clamp, None or infinity)", text(limit));
  }
  if (!std::isfinite(up_offset)) check.fail("up_offset", "a finite number", text(up_offset));
  if (up_offset != 0 && !gated) check.fail("up_offset", "0 without a gate", text(up_offset));
  for (const auto& [name, cap] : {std::pair{"gate_cap", gate_cap}, {"up_cap", up_cap}}) {
    if (!std::isnormal(cap) || cap < 0) check.fail(name, "a finite number above 0", text(cap));
  }
  return activation;
}

/// `x` is what the first product reads: for `moe`, one row for each token and choice.
BlockProblem block(Arguments& check, const Matrix& x, const FeedForward& ffn,
                   const Options& options, bool grouped) {
  const GemmProblem both{.x = x,
                         .out = {.dtype = x.values.dtype},
                         .grouped = grouped,
                         .zero_tail = !grouped,
                         .options = checked(check, options)};
  BlockProblem p{both, both};
  auto& [up, down] = p;
  const Dim model{"D", x.cols};
  up.gated = ffn.gate.has_value();
  up.w = weights(check, up.gated ? "gate" : "up", ffn.gate ? *ffn.gate : ffn.up, weights_for(x),
                 {grouped ? std::optional(kAnyExperts) : std::nullopt, {{"H"}, model}});
  const std::optional<Dim> experts = experts_of(up.w, grouped);
  const Dim hidden{"H", up.n()};
  if (up.gated) {
    up.up = weights(check, "up", ffn.up, {type_of(up.w)}, {experts, {hidden, model}});
    if (up.up.scaling != up.w.scaling) {
      check.fail("up", concat(up.w.scaling, ", like gate"), text(up.up.scaling));
    }
    up.bias = bias(check, "gate_bias", ffn.gate_bias, experts, hidden);
  } else if (ffn.gate_bias) {
    check.fail("gate_bias", "none without a gate", "a tensor");
  }
  (up.gated ? up.up_bias : up.bias) = bias(check, "up_bias", ffn.up_bias, experts, hidden);
  up.activation = checked(check, ffn.activation, up.gated);
  check.expect_shape("the hidden activations", {x.rows, up.n()}, 2, {{"M"}, hidden});

  down.options.config = options.down_config.value_or(options.config);
  down.x.cols = up.n();
  down.w = weights(check, "down", ffn.down, {type_of(up.w)}, {experts, {model, hidden}});
  down.bias = bias(check, "down_bias", ffn.down_bias, experts, model);
  return p;
}

/// Whether both are the same elements. The stride of a dimension of one says nothing.
bool is_same_matrix(const Tensor& a, const Tensor& b) {
  const auto same_step = [&](int dim) {
    return a.shape[dim] == 1 || a.strides[dim] == b.strides[dim];
  };
  return a.data == b.data && a.dtype == b.dtype && same_step(0) && same_step(1);
}

Routing checked(const Arguments& check, Routing routing, int experts, int top_k) {
  check.expect_known("scoring", routing.scoring, Scoring::sqrt_softplus);
  check.expect_known("group_score", routing.group_score, GroupScore::max);
  if (!std::isfinite(routing.scale)) check.fail("scale", "a finite number", text(routing.scale));
  if (routing.groups < 1 || experts % routing.groups != 0) {
    check.fail("groups", concat("a positive divisor of E=", experts), text(routing.groups));
  }
  if (routing.top_groups < 1 || routing.top_groups > routing.groups) {
    check.fail("top_groups", concat("1 to groups=", routing.groups), text(routing.top_groups));
  }
  if (routing.top_groups == routing.groups) routing.groups = routing.top_groups = 1;
  const int group_size = experts / routing.groups;
  if (routing.groups > 1 && group_size < 2 && routing.group_score == GroupScore::top2) {
    check.fail("groups", "at least 2 experts in a group", text(group_size));
  }
  const int eligible = group_size * routing.top_groups;
  if (top_k > eligible) {
    check.fail("top_k", concat("at most the ", eligible, " experts to choose from"), text(top_k));
  }
  return routing;
}

void expect_count(const Arguments& check, std::int64_t count) {
  if (count < 0 || count > kMaxProblems) {
    check.fail("problems", concat("0 to ", kMaxProblems, " problems"), text(count));
  }
}

/// [R, K], or [E, R, K] if `rank` allows.
Shape any_matrices(int rank, const Dim& leading) {
  return {rank >= 3 ? std::optional(leading) : std::nullopt, {{"R"}, {"K"}}};
}

Shape shape_like(const Matrix& matrix, int rank) {
  return {experts_of(matrix, rank == 3), {{"R", matrix.rows}, {"K", matrix.cols}}};
}

Matrix floats_to_quantize(Arguments& check, const Tensor& x, bool to_nibbles) {
  const Matrix in = check.matrix("x", x, kFloats, any_matrices(x.rank, {"E"}));
  if (to_nibbles && in.cols % 2 != 0) {
    check.fail("x", "an even K", concat("shape ", text(x.shape, x.rank)));
  }
  return in;
}

Matrix packed_weights(Arguments& check, const Packed& packed, Types types) {
  return weights(check, "packed", packed, types, any_matrices(packed.rank, kAnyExperts));
}

}  // namespace

GemmProblem describe(Arguments& check, const GemmArgs& args, const Options& options) {
  return product(check, args, options, false);
}

GemmProblem describe(Arguments& check, const GroupedGemmArgs& args, const Options& options) {
  GemmProblem problem = product(check, args, options, true);
  problem.ends = check.input("ends", args.ends, {DType::i32}, {Dim{"E", problem.w.groups}});
  return problem;
}

void expect_ordered_ends(const Arguments& check, const Array& ends, std::int64_t groups,
                         std::int64_t rows) {
  std::int32_t previous = 0;
  for (int group = 0; group < groups; ++group) {
    const std::int32_t end = static_cast<const std::int32_t*>(ends.data)[ends.offset(0, 0, group)];
    if (end < previous || end > rows) {
      check.fail({"ends", nullptr, group},
                 concat("a row from ", previous, " to T=", rows, ", as ends never fall"),
                 text(end));
    }
    previous = end;
  }
}

ListProblems describe(Arguments& check, const GemmListArgs& args, const Options& options,
                      std::vector<DeviceListProblem>& entries) {
  ListProblems list{.entries = {}, .options = checked(check, options)};
  if (args.problems.empty()) return list;
  expect_count(check, std::ssize(args.problems));
  list.in_dtype = args.problems[0].x.dtype;
  list.out_dtype = args.problems[0].out.dtype;
  entries.reserve(args.problems.size());
  for (int index = 0; const ListProblem& p : args.problems) {
    const auto name = [&](const char* member) { return Name{"problems", member, index}; };
    const Matrix x = check.matrix(name("x"), p.x, kFloats, {{"M"}, {"K"}});
    check.expect_type(name("x"), p.x.dtype, {list.in_dtype});
    expect_multipliable(check, name("x"), p.x.dtype);
    const Matrix w = check.matrix(name("w"), p.w, {p.x.dtype}, {{"N"}, {"K", x.cols}});
    const MutableArray out = check.float_output(name("out"), p.out, {{"M", x.rows}, {"N", w.rows}});
    check.expect_type(name("out"), out.dtype, {list.out_dtype});
    ++index;
    if (x.rows == 0 || w.rows == 0) continue;
    entries.push_back({.x = x.values.data,
                       .w = w.values.data,
                       .out = out.data,
                       .x_strides = {x.values.row_stride, x.values.col_stride},
                       .w_strides = {w.values.row_stride, w.values.col_stride},
                       .out_strides = {out.row_stride, out.col_stride},
                       .m = static_cast<std::int32_t>(x.rows),
                       .n = static_cast<std::int32_t>(w.rows),
                       .k = static_cast<std::int32_t>(x.cols),
                       .alpha = p.alpha,
                       .beta = p.beta});
  }
  list.entries = entries;
  return list;
}

ListProblems describe(Arguments& check, const DeviceGemmListArgs& args, const Options& options) {
  expect_count(check, args.count);
  check.expect_device("problems", args.device);
  check.expect_type("in_dtype", args.in_dtype, kFloats);
  expect_multipliable(check, "in_dtype", args.in_dtype);
  check.expect_type("out_dtype", args.out_dtype, kFloats);
  const auto count = static_cast<std::size_t>(args.count);
  check.memory("problems", args.problems, count * sizeof(DeviceListProblem),
               alignof(DeviceListProblem), false);
  return {.entries = {args.problems, count},
          .on_device = args.device.type != DeviceType::cpu,
          .in_dtype = args.in_dtype,
          .out_dtype = args.out_dtype,
          .options = checked(check, options)};
}

BlockProblem describe(Arguments& check, const SwigluArgs& args, const Options& options) {
  const Matrix x = activations(check, args.x, kFloats, {{"M"}, {"D"}});
  BlockProblem problem = block(check, x, args.ffn, options, false);
  problem.down.out = check.float_output("out", args.out, {{"M", x.rows}, {"D", x.cols}});
  return problem;
}

MoeProblem describe(Arguments& check, const MoeArgs& args, const Options& options) {
  std::optional<Matrix> fp8_x;
  if (args.x_scales) {
    fp8_x = activations(check, FP8{args.x, *args.x_scales, {1, 128}}, {DType::fp8}, {{"T"}, {"D"}});
  }
  const Matrix x =
      fp8_x ? Matrix{.rows = fp8_x->rows, .cols = fp8_x->cols, .values = {.dtype = DType::bf16}}
            : activations(check, args.x, kFloats, {{"T"}, {"D"}});
  const Dim tokens{"T", x.rows};
  Choices choices;
  choices.ids = check.input("ids", args.ids, {DType::i32, DType::i64},
                            {tokens, {"top_k", std::nullopt, kMaxTopK}});
  choices.top_k = static_cast<int>(args.ids.shape[1]);
  choices.weights =
      check.input("weights", args.weights, kFloats, {tokens, {"top_k", choices.top_k}});
  const Matrix sorted_x{.format = x.format,
                        .rows = x.rows * choices.top_k,
                        .cols = x.cols,
                        .values = {.dtype = x.values.dtype}};
  check.expect_shape("the rows that ids selects", {sorted_x.rows, x.cols}, 2, {{"T*top_k"}, {"D"}});
  const BlockProblem experts = block(check, sorted_x, args.ffn, options, true);
  if (fp8_x && experts.up.w.format != Format::fp8) {
    check.fail("x", "floats, as the weights are not FP8", "FP8");
  }
  choices.id_count = choices.experts = static_cast<int>(experts.up.w.groups);
  if (args.expert_map) {
    choices.expert_map =
        check.input("expert_map", *args.expert_map, {DType::i32}, {Dim{"all experts"}});
    choices.id_count = static_cast<int>(args.expert_map->shape[0]);
  }
  const MutableArray out = check.float_output("out", args.out, {tokens, {"D", x.cols}});
  if (is_same_matrix(args.x, args.out)) check.allow_overwriting("x");
  return {x, choices, args.weigh_input, experts, out, fp8_x};
}

RouteProblem describe(Arguments& check, const RouteArgs& args) {
  RouteProblem p;
  p.logits = check.input("logits", args.logits, kFloats, {{"T"}, kAnyExperts});
  p.tokens = args.logits.shape[0];
  p.experts = static_cast<int>(args.logits.shape[1]);
  const Dim tokens{"T", p.tokens};
  p.bias = bias(check, "bias", args.bias, std::nullopt, {"E", p.experts});
  p.ids = check.output("ids", args.ids, {DType::i32}, {tokens, {"top_k", std::nullopt, kMaxTopK}});
  p.top_k = static_cast<int>(args.ids.shape[1]);
  const Shape chosen{tokens, {"top_k", p.top_k}};
  p.weights = check.purpose() == Purpose::reference
                  ? check.float_output("weights", args.weights, chosen)
                  : check.output("weights", args.weights, {DType::f32}, chosen);
  p.routing = checked(check, args.routing, p.experts, p.top_k);
  return p;
}

Conversion<Destination> describe_quantize(Arguments& check, const Tensor& x,
                                          const MutableMXFP4& out, Rounding rounding) {
  check.expect_known("rounding", rounding, Rounding::ceil);
  const Matrix in = floats_to_quantize(check, x, true);
  return {in, check.quantized_output("out", out, shape_like(in, x.rank))};
}

Conversion<Destination> describe_quantize(Arguments& check, const Tensor& x,
                                          const MutableScaled& out) {
  const Matrix in = floats_to_quantize(check, x, !std::holds_alternative<MutableFP8>(out));
  return {in, check.quantized_output("out", out, shape_like(in, x.rank))};
}

Conversion<MutableArray> describe_dequantize(Arguments& check, const Operand& q,
                                             const MutableTensor& out) {
  const Matrix in = check.matrix("q", q, kAnyOperand, any_matrices(rank_of(q), {"E"}));
  return {in, check.float_output("out", out, shape_like(in, rank_of(q)))};
}

Matrix describe_pack(Arguments& check, const Operand& w) {
  if (check.purpose() == Purpose::call) expect_unpacked(check, "w", w);
  const Matrix result = weights(check, "w", w, kAnyOperand, any_matrices(rank_of(w), kAnyExperts));
  expect_multipliable(check, "w", type_of(result));
  return result;
}

int rank_of(const Operand& operand) {
  return std::visit(
      [](const auto& held) {
        if constexpr (requires { held.codes; }) {
          return held.codes.rank;
        } else if constexpr (requires { held.values; }) {
          return held.values.rank;
        } else {
          return held.rank;
        }
      },
      operand);
}

Conversion<Destination> describe_unpack(Arguments& check, const Packed& packed,
                                        const MutableTensor& out) {
  const Matrix in = packed_weights(check, packed, kFloats);
  expect_multipliable(check, "packed", packed.dtype);
  return {in,
          {.values = check.output("out", out, {packed.dtype}, shape_like(in, packed.rank)),
           .format = in.format}};
}

Conversion<Destination> describe_unpack(Arguments& check, const Packed& packed,
                                        const MutableMXFP4& out) {
  const Matrix in = packed_weights(check, packed, {DType::mxfp4});
  return {in, check.quantized_output("out", out, shape_like(in, packed.rank))};
}

Conversion<Destination> describe_unpack(Arguments& check, const Packed& packed,
                                        const MutableScaled& out) {
  const Matrix in = packed_weights(check, packed, kAnyOperand);
  const Destination plain = check.quantized_output("out", out, shape_like(in, packed.rank));
  check.expect_type("packed", packed.dtype, {row_of(plain.format).dtype});
  if (plain.scaling != in.scaling) check.fail("out", text(in.scaling), text(plain.scaling));
  return {in, plain};
}

Operand as_operand(const Scaled& q) {
  return std::visit([](const auto& held) { return Operand(held); }, q);
}

}  // namespace nybl::core
