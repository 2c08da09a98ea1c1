#include "tests/support/feed_forward_case.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <sstream>

#include "nybl/reference.h"

namespace nybl::test {
namespace {

Shape with_experts(const FeedForwardSpec& spec, Shape shape) {
  if (spec.experts) shape.insert(shape.begin(), *spec.experts);
  return shape;
}

TestMatrix draw_weights(Device device, const MatrixSpec& spec, const Shape& shape, Random& random) {
  TestMatrix matrix(device, spec, shape);
  matrix.fill(random, support::Distribution::of_weights(shape.back()));
  return matrix;
}

}  // namespace

FeedForwardSpec random_feed_forward(Random& random, DType x, const Format& w) {
  const auto size = [&] {
    return w.fit(core::round_up(random.integer(1, 260), pick<int>(random, {1, 32})));
  };
  const std::vector<DType> floats{DType::bf16, DType::f16, DType::f32};
  FeedForwardSpec spec{.m = random.integer(1, pick<int>(random, {4, 40, 200})),
                       .d = size(),
                       .h = size(),
                       .x = random_matrix(random, x, false),
                       .w = random_matrix(random, w, true),
                       .top_k = random.integer(1, 5),
                       .out = pick(random, floats),
                       .out_layout = random_layout(random, false),
                       .small_layout = random_layout(random, false),
                       .activation = pick<Activation>(random, {{}, kGptOss, {.limit = 1}}),
                       .ids = pick<DType>(random, {DType::i32, DType::i64}),
                       .weights = pick(random, floats)};
  spec.w.layout.broadcast = false;  // Equal rows would make rounding errors add up.
  if (random.integer(0, 1) == 1) spec.bias = pick(random, floats);
  if (spec.w.storage == Storage::plain && (w.dtype != DType::fp8 || w.scaling.block.rows == 1)) {
    spec.fusion = pick<Fusion>(random, {Fusion::none, Fusion::halves, Fusion::alternate_rows});
  }
  if (random.integer(0, 3) == 0) spec.up = random_matrix(random, w, true);
  if (spec.up) spec.up->layout.broadcast = false;
  return spec;
}

FeedForwardCase::FeedForwardCase(Device device, const FeedForwardSpec& spec)
    : Case(device),
      x(device, spec.x, {spec.m, spec.d}),
      out(device, spec.out.value_or(spec.x.dtype), {spec.m, spec.d}, spec.out_layout),
      spec_(spec) {
  Random random(spec.m * 1000003 + spec.d * 1009 + spec.h);
  const auto draw_bias = [&](std::int64_t size) {
    if (!spec.bias) return TestTensor();
    TestTensor bias(device, *spec.bias, with_experts(spec, {size}), spec.small_layout);
    bias.fill(Data::normal, random, 0.5);
    return bias;
  };
  const std::int64_t gate_rows = spec.fusion == Fusion::none ? spec.h : 2 * spec.h;
  if (spec.gated) {
    gate = draw_weights(device, spec.w, with_experts(spec, {gate_rows, spec.d}), random);
    gate_bias = draw_bias(gate_rows);
  }
  if (spec.fusion == Fusion::none) {
    up = draw_weights(device, spec.up.value_or(spec.w), with_experts(spec, {spec.h, spec.d}),
                      random);
    up_bias = draw_bias(spec.h);
  }
  down = draw_weights(device, spec.w, with_experts(spec, {spec.d, spec.h}), random);
  down_bias = draw_bias(spec.d);
  if (spec.experts) {
    ids = TestTensor(device, spec.ids, {spec.m, spec.top_k}, spec.small_layout);
    weights = TestTensor(device, spec.weights, {spec.m, spec.top_k}, spec.small_layout);
  }
  if (spec.all_experts) {
    expert_map = TestTensor(device, DType::i32, {*spec.all_experts}, spec.small_layout);
  }
  FeedForwardCase::redraw(random);
}

void FeedForwardCase::redraw(Random& random) {
  x.fill(Data::normal, random);
  if (!spec_.experts) return;
  if (spec_.all_experts) random.fill_integers(expert_map.host(), -2, *spec_.experts);
  const std::int64_t known = spec_.all_experts.value_or(*spec_.experts);
  for (std::int64_t token = 0; token < spec_.m; ++token) {
    for (std::int64_t j = 0; j < spec_.top_k; ++j) {
      // The smaller of two draws, so that experts are unevenly loaded.
      const std::int64_t first = random.integer(0, known);
      std::int64_t id = std::min(first, random.integer(0, known));
      if (random.integer(0, 15) == 0) id = -1;
      ids.set({token, j}, static_cast<double>(id));
      weights.set({token, j}, 0.25 + random.uniform() / 2);
    }
  }
}

FeedForward FeedForwardCase::ffn(bool on_host) const {
  const auto operand = [&](const TestMatrix& matrix) {
    return on_host ? matrix.host() : matrix.view();
  };
  const auto bias = [&](const TestTensor& t) { return if_present(on_host ? t.host() : t.view()); };
  FeedForward result{operand(gate), operand(up),     operand(down),   bias(gate_bias),
                     bias(up_bias), bias(down_bias), spec_.activation};
  if (!spec_.gated) {
    result.gate.reset();
    result.activation.up_offset = 0;
  }
  if (spec_.fusion == Fusion::none) return result;

  const std::int64_t step = spec_.fusion == Fusion::halves ? 1 : 2;
  const std::int64_t first_up = spec_.fusion == Fusion::halves ? spec_.h : 1;
  result.up = slice_rows(operand(gate), first_up, spec_.h, step);
  result.gate = slice_rows(operand(gate), 0, spec_.h, step);
  if (const std::optional<Tensor> both = result.gate_bias) {
    result.up_bias = slice(*both, both->rank - 1, first_up, spec_.h, step);
    result.gate_bias = slice(*both, both->rank - 1, 0, spec_.h, step);
  }
  return result;
}

SwigluArgs FeedForwardCase::args() const { return {x.values().view(), ffn(false), out.view()}; }

MoeArgs FeedForwardCase::moe_args() const {
  return {x.values().view(), ffn(false), ids.view(),
          weights.view(),    out.view(), if_present(expert_map.view()),
          spec_.weigh_input};
}

std::string FeedForwardCase::describe() const {
  std::ostringstream text;
  text << (spec_.experts ? "moe" : "swiglu") << " M=" << spec_.m << " D=" << spec_.d
       << " H=" << spec_.h << " x" << spec_.x << " w" << spec_.w << " out("
       << name(out.host().dtype) << spec_.out_layout
       << ") activation=" << static_cast<int>(spec_.activation.kind)
       << " limit=" << spec_.activation.limit << (spec_.gated ? "" : " no gate");
  if (spec_.up) text << " up" << *spec_.up;
  if (spec_.fusion != Fusion::none)
    text << (spec_.fusion == Fusion::halves ? " halves" : " alternate rows");
  if (spec_.bias) text << " bias(" << name(*spec_.bias) << spec_.small_layout << ')';
  if (spec_.experts) {
    text << " E=" << *spec_.experts << " top_k=" << spec_.top_k << " ids(" << name(spec_.ids)
         << spec_.small_layout << ") weights(" << name(spec_.weights) << ')'
         << (spec_.weigh_input ? " weigh_input" : "");
    if (spec_.all_experts) text << " expert_map of " << *spec_.all_experts;
  }
  return text.str();
}

std::vector<Config> FeedForwardCase::configs() const {
  return spec_.experts ? nybl::configs(moe_args()) : nybl::configs(args());
}

std::size_t FeedForwardCase::workspace_size(const Options& options) const {
  return spec_.experts ? nybl::workspace_size(moe_args(), options)
                       : nybl::workspace_size(args(), options);
}

std::vector<Step> FeedForwardCase::explain(const Options& options) const {
  return spec_.experts ? nybl::explain(moe_args(), options) : nybl::explain(args(), options);
}

void FeedForwardCase::launch(const Context& context, const Options& options) const {
  if (spec_.experts) return moe(moe_args(), context, options);
  swiglu(args(), context, options);
}

testing::AssertionResult FeedForwardCase::passes_in_place() {
  upload();
  out.fill([&](const Dims& index) { return x.values().get(index); });
  out.upload();
  MoeArgs args = moe_args();
  args.x = args.out;
  const Scratch scratch(args.x.device, nybl::workspace_size(args));
  moe(args, scratch.context());
  return is_right() << " of " << describe();
}

testing::AssertionResult FeedForwardCase::passes_on_first(std::int64_t count) {
  out.fill([&](const Dims& at) { return at[0] < count ? std::nan("") : out.get(at); });
  out.upload();
  MoeArgs args = moe_args();
  for (Tensor* all : {&args.x, &args.ids, &args.weights}) *all = slice(*all, 0, 0, count);
  args.out = slice(args.out, 0, 0, count);
  const Scratch scratch(args.x.device, nybl::workspace_size(args));
  moe(args, scratch.context());
  testing::AssertionResult result = is_right();
  if (!scratch.memory.bands_intact())
    result = testing::AssertionFailure() << "wrote outside the workspace";
  return result << "\n  with the first " << count << " tokens of " << describe();
}

void FeedForwardCase::upload_inputs() {
  for (TestMatrix* matrix : {&x, &gate, &up, &down}) matrix->upload();
  for (const TestTensor& tensor : {gate_bias, up_bias, down_bias, ids, weights, expert_map}) {
    tensor.upload();
  }
}

bool FeedForwardCase::inputs_unchanged() const {
  return std::ranges::all_of(std::array{x, gate, up, down}, &TestMatrix::unchanged) &&
         std::ranges::all_of(std::array{gate_bias, up_bias, down_bias, ids, weights, expert_map},
                             &TestTensor::unchanged);
}

double FeedForwardCase::row_limit(Precision precision) const {
  if (precision == Precision::fast) return 8e-2;
  // The documented limits are for BF16, and shrink with the rounding error of finer types.
  const double coarsest = std::max(unit_roundoff(spec_.x.dtype), unit_roundoff(out.host().dtype));
  return std::max((spec_.experts ? 6e-3 : 4e-3) * coarsest / unit_roundoff(DType::bf16), 2e-5);
}

Table FeedForwardCase::reference() const {
  Table want(core::ceil_div(spec_.m, spec_.row_step), spec_.d);
  const auto sample = [&](const TestTensor& all) {
    return slice(all.host(), 0, 0, want.rows, spec_.row_step);
  };
  if (spec_.experts) {
    reference::moe({sample(x.values()), ffn(true), sample(ids), sample(weights), want.view(),
                    if_present(expert_map.host()), spec_.weigh_input});
  } else {
    reference::swiglu({sample(x.values()), ffn(true), want.view()});
  }
  return want;
}

std::vector<Expected> FeedForwardCase::expect(Precision precision) const {
  std::vector<Expected> result(1);
  auto& [want, slack, limit_of_rows, step] = result[0];
  step = spec_.row_step;
  want = slack = reference();

  // An element may be off by six times the error that its row may have on average. Short rows
  // tell little about that average, and are taken to be no smaller than is usual.
  const bool is_large = spec_.d >= 64 && spec_.h >= 128;
  const double limit = row_limit(precision);
  for (std::int64_t row = 0; row < want.rows; ++row) {
    double squares = 0;
    for (std::int64_t col = 0; col < want.cols; ++col) {
      if (!std::isnan(want.at(row, col))) squares += std::pow(want.at(row, col), 2);
    }
    const double typical = std::sqrt(squares / static_cast<double>(want.cols));
    for (std::int64_t col = 0; col < want.cols; ++col) {
      slack.at(row, col) = 6 * limit * std::max(typical, is_large ? 0 : 0.5);
    }
  }
  limit_of_rows = is_large ? limit : 0;
  return result;
}

}  // namespace nybl::test
