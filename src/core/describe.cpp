#include "core/describe.h"

#include <cmath>
#include <variant>

#include "core/text.h"

namespace nybl::core {
namespace {

constexpr Types kAnyOperand = kFloats.with(DType::mxfp4);

void expect_multipliable(const Arguments& check, Name name, DType dtype) {
  if (dtype == DType::f32 && check.device().type != DeviceType::cpu) {
    check.fail(name, concat("a 16-bit type on ", check.device()), "f32, which is for the cpu only");
  }
}

void expect_unpacked(const Arguments& check, Name name, const Operand& operand) {
  if (std::holds_alternative<Packed>(operand)) {
    check.fail(name, "a tensor or MXFP4", "packed weights");
  }
}

const Options& checked(const Arguments& check, const Options& options) {
  check.expect_known("precision", options.precision, Precision::fast);
  return options;
}

Matrix activations(Arguments& check, const Operand& x, Types types, const Shape& shape) {
  expect_unpacked(check, "x", x);
  const Matrix result = check.matrix("x", x, types, shape);
  expect_multipliable(check, "x", result.dtype);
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
  p.x = activations(check, args.x, kAnyOperand, {{rows}, {"K"}});
  p.w =
      check.matrix("w", args.w, {p.x.dtype, DType::mxfp4},
                   {grouped ? std::optional(kAnyExperts) : std::nullopt, {{"N"}, {"K", p.x.cols}}});
  p.bias = bias(check, "bias", args.bias, experts_of(p.w, grouped), {"N", p.n()});
  p.out = check.float_output("out", args.out, {{rows, p.m()}, {"N", p.n()}});
  return p;
}

Activation checked(const Arguments& check, const Activation& activation) {
  const auto [alpha, limit, up_offset] = activation;
  if (!std::isfinite(alpha)) check.fail("alpha", "a finite number", text(alpha));
  if (std::isnan(limit) || limit < 0) check.fail("limit", "at least 0", text(limit));
  if (!std::isfinite(up_offset)) check.fail("up_offset", "a finite number", text(up_offset));
  return activation;
}

/// `x` is what the first product reads: for `moe`, one row for each token and choice.
FeedForwardProblem feed_forward(Arguments& check, const Matrix& x, const FeedForward& ffn,
                                const Options& options, bool grouped) {
  const GemmProblem both{.x = x,
                         .out = {.dtype = x.dtype},
                         .grouped = grouped,
                         .zero_tail = !grouped,
                         .options = checked(check, options)};
  GemmProblem gated = both;
  const Dim model{"D", x.cols};
  gated.w = check.matrix("gate", ffn.gate, {x.dtype, DType::mxfp4},
                         {grouped ? std::optional(kAnyExperts) : std::nullopt, {{"H"}, model}});
  const std::optional<Dim> experts = experts_of(gated.w, grouped);
  const Dim hidden{"H", gated.n()};
  gated.gated = true;
  gated.up = check.matrix("up", ffn.up, {gated.w.dtype}, {experts, {hidden, model}});
  gated.bias = bias(check, "gate_bias", ffn.gate_bias, experts, hidden);
  gated.up_bias = bias(check, "up_bias", ffn.up_bias, experts, hidden);
  gated.activation = checked(check, ffn.activation);
  check.expect_shape("the hidden activations", {x.rows, gated.n()}, 2, {{"M"}, hidden});

  GemmProblem down = both;
  down.follows_gated = gated.n() > 0;
  down.x.cols = gated.n();
  down.w = check.matrix("down", ffn.down, {gated.w.dtype}, {experts, {model, hidden}});
  down.bias = bias(check, "down_bias", ffn.down_bias, experts, model);
  return {gated, down};
}

Routing checked(const Arguments& check, Routing routing, int experts, int top_k) {
  check.expect_known("scoring", routing.scoring, Scoring::sqrt_softplus);
  if (!std::isfinite(routing.scale)) check.fail("scale", "a finite number", text(routing.scale));
  if (routing.groups < 1 || experts % routing.groups != 0) {
    check.fail("groups", concat("a positive divisor of E=", experts), text(routing.groups));
  }
  if (routing.top_groups < 1 || routing.top_groups > routing.groups) {
    check.fail("top_groups", concat("1 to groups=", routing.groups), text(routing.top_groups));
  }
  if (routing.top_groups == routing.groups) routing.groups = routing.top_groups = 1;
  const int group_size = experts / routing.groups;
  if (routing.groups > 1 && group_size < 2) {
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

Matrix packed_weights(Arguments& check, const Packed& packed, Types types) {
  return check.matrix("packed", packed, types, any_matrices(packed.rank, kAnyExperts));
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
    check.expect_type(name("x"), x.dtype, {list.in_dtype});
    expect_multipliable(check, name("x"), x.dtype);
    const Matrix w = check.matrix(name("w"), p.w, {x.dtype}, {{"N"}, {"K", x.cols}});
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

FeedForwardProblem describe(Arguments& check, const SwigluArgs& args, const Options& options) {
  const Matrix x = activations(check, args.x, kFloats, {{"M"}, {"D"}});
  FeedForwardProblem problem = feed_forward(check, x, args.ffn, options, false);
  problem.down.out = check.float_output("out", args.out, {{"M", x.rows}, {"D", x.cols}});
  return problem;
}

MoeProblem describe(Arguments& check, const MoeArgs& args, const Options& options) {
  const Matrix x = activations(check, args.x, kFloats, {{"T"}, {"D"}});
  const Dim tokens{"T", x.rows};
  const Array ids = check.input("ids", args.ids, {DType::i32, DType::i64},
                                {tokens, {"top_k", std::nullopt, kMaxTopK}});
  const auto top_k = static_cast<int>(args.ids.shape[1]);
  const Array weights = check.input("weights", args.weights, kFloats, {tokens, {"top_k", top_k}});
  const Matrix sorted_x{
      .dtype = x.dtype, .rows = x.rows * top_k, .cols = x.cols, .values = {.dtype = x.dtype}};
  check.expect_shape("the rows that ids selects", {sorted_x.rows, x.cols}, 2, {{"T*top_k"}, {"D"}});
  const FeedForwardProblem experts = feed_forward(check, sorted_x, args.ffn, options, true);
  const MutableArray out = check.float_output("out", args.out, {tokens, {"D", x.cols}});
  return {{.x = x, .ids = ids, .top_k = top_k, .experts = static_cast<int>(experts.gated.w.groups)},
          experts,
          {.weights = weights, .tokens = x.rows, .features = x.cols, .top_k = top_k, .out = out}};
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
  const Matrix in = check.matrix("x", x, kFloats, any_matrices(x.rank, {"E"}));
  if (in.cols % 2 != 0) check.fail("x", "an even K", concat("shape ", text(x.shape, x.rank)));
  return {in, check.mxfp4_output("out", out, shape_like(in, x.rank))};
}

Conversion<MutableArray> describe_dequantize(Arguments& check, const MXFP4& q,
                                             const MutableTensor& out) {
  const Matrix in = check.matrix("q", q, kAnyOperand, any_matrices(q.codes.rank, {"E"}));
  return {in, check.float_output("out", out, shape_like(in, q.codes.rank))};
}

Matrix describe_pack(Arguments& check, const Operand& w) {
  expect_unpacked(check, "w", w);
  const auto* const q = std::get_if<MXFP4>(&w);
  const int rank = q != nullptr ? q->codes.rank : std::get<Tensor>(w).rank;
  const Matrix result = check.matrix("w", w, kAnyOperand, any_matrices(rank, kAnyExperts));
  expect_multipliable(check, "w", result.dtype);
  return result;
}

Conversion<Destination> describe_unpack(Arguments& check, const Packed& packed,
                                        const MutableTensor& out) {
  const Matrix in = packed_weights(check, packed, kFloats);
  expect_multipliable(check, "packed", in.dtype);
  return {in, {.values = check.output("out", out, {in.dtype}, shape_like(in, packed.rank))}};
}

Conversion<Destination> describe_unpack(Arguments& check, const Packed& packed,
                                        const MutableMXFP4& out) {
  const Matrix in = packed_weights(check, packed, {DType::mxfp4});
  return {in, check.mxfp4_output("out", out, shape_like(in, packed.rank))};
}

}  // namespace nybl::core
