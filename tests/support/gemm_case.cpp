#include "tests/support/gemm_case.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <sstream>

#include "nybl/reference.h"

namespace nybl::test {
namespace {

Shape with_groups(const GemmSpec& spec, Shape shape) {
  if (spec.ends) shape.insert(shape.begin(), std::ssize(*spec.ends));
  return shape;
}

/// Eight-bit activations are off by a share of their own size (FP8) or of the largest (integers).
void add_share_of_row_maximum(const MutableTensor& magnitudes) {
  for (std::int64_t row = 0; row < magnitudes.shape[0] && magnitudes.shape[1] > 0; ++row) {
    const std::span values(static_cast<float*>(magnitudes.data) + row * magnitudes.shape[1],
                           magnitudes.shape[1]);
    const float largest = std::ranges::max(values);
    for (float& value : values) value += largest / 16;
  }
}

}  // namespace

GemmSpec random_gemm(Random& random, const Format& x, const Format& w, std::int64_t largest) {
  const auto size = [&] {
    const std::int64_t any =
        random.integer(1, pick<std::int64_t>(random, {8, 70, largest, largest}));
    return core::round_up(any, pick<std::int64_t>(random, {1, 1, 8, 32}));
  };
  const std::vector<DType> floats{DType::bf16, DType::f16, DType::f32};
  GemmSpec spec{.m = size(),
                .n = size(),
                .k = w.fit(size() * (w.is_quantized() && w.dtype != DType::fp8 ? 2 : 1)),
                .x = random_matrix(random, x, false),
                .w = random_matrix(random, w, true),
                .out = pick(random, floats),
                .out_layout = random_layout(random, false),
                .small_layout = random_layout(random, false)};
  if (random.integer(0, 1) == 1) spec.bias = pick(random, floats);
  spec.x.low_scale = pick<int>(random, {124, 124, 123, 112});
  spec.w.low_scale = pick<int>(random, {124, 124, 123, 112});
  // Rows that repeat, or whose scales differ wholly, leave few independent values in a row's norm.
  spec.random = !spec.w.layout.broadcast && spec.w.low_scale > 120;
  return spec;
}

std::vector<int> random_ends(Random& random, std::int64_t groups, std::int64_t rows) {
  std::vector<int> ends;
  for (std::int64_t group = 0; group < groups; ++group) {
    const bool empty = group > 0 && random.integer(0, 3) == 0;
    ends.push_back(empty ? ends.back() : static_cast<int>(random.integer(0, rows)));
  }
  std::ranges::sort(ends);
  if (groups > 0 && random.integer(0, 1) == 0) ends.back() = static_cast<int>(rows);
  return ends;
}

GemmCase::GemmCase(Device device, const GemmSpec& spec)
    : Case(device),
      x(device, spec.x, {spec.m, spec.k}),
      w(device, spec.w, with_groups(spec, {spec.n, spec.k})),
      out(device, spec.out, {spec.m, spec.n}, spec.out_layout),
      spec_(spec) {
  Random random(spec.m * 1000003 + spec.n * 1009 + spec.k);
  x.fill(spec.data, random);
  w.fill(spec.data, random);
  if (spec.bias) {
    bias = TestTensor(device, *spec.bias, with_groups(spec, {spec.n}), spec.small_layout);
    bias.fill(spec.data, random);
  }
  if (spec.ends) {
    ends = TestTensor(device, DType::i32, with_groups(spec, {}), spec.small_layout);
    set_ends(*spec.ends);
  }
}

void GemmCase::set_ends(const std::vector<int>& values) const {
  ends.fill([&](const Dims& index) { return values[index[0]]; });
}

GemmArgs GemmCase::args() const {
  return {x.view(), w.view(), out.view(), if_present(bias.view())};
}

GroupedGemmArgs GemmCase::grouped_args() const {
  return {x.view(), w.view(), ends.view(), out.view(), if_present(bias.view())};
}

std::string GemmCase::describe() const {
  std::ostringstream text;
  text << (spec_.ends ? "grouped_gemm" : "gemm") << " M=" << spec_.m << " N=" << spec_.n
       << " K=" << spec_.k << " x" << spec_.x << " w" << spec_.w << " out(" << name(spec_.out)
       << spec_.out_layout << ')';
  if (spec_.bias) text << " bias(" << name(*spec_.bias) << spec_.small_layout << ')';
  if (spec_.ends) {
    text << " E=" << spec_.ends->size() << " ends"
         << testing::PrintToString(support::values(ends.host()));
  }
  return text.str();
}

std::vector<Config> GemmCase::configs() const {
  return spec_.ends ? nybl::configs(grouped_args()) : nybl::configs(args());
}

std::size_t GemmCase::workspace_size(const Options& options) const {
  return spec_.ends ? nybl::workspace_size(grouped_args(), options)
                    : nybl::workspace_size(args(), options);
}

std::vector<Step> GemmCase::explain(const Options& options) const {
  return spec_.ends ? nybl::explain(grouped_args(), options) : nybl::explain(args(), options);
}

void GemmCase::launch(const Context& context, const Options& options) const {
  if (spec_.ends) return grouped_gemm(grouped_args(), context, options);
  gemm(args(), context, options);
}

void GemmCase::redraw(Random& random) {
  x.fill(spec_.data, random);
  if (w.format().is_scaled()) w.fill(spec_.data, random);
  if (spec_.ends) set_ends(random_ends(random, std::ssize(*spec_.ends), spec_.m));
}

void GemmCase::upload_inputs() {
  x.upload();
  w.upload();
  bias.upload();
  ends.upload();
}

bool GemmCase::inputs_unchanged() const {
  return x.unchanged() && w.unchanged() && bias.unchanged() && ends.unchanged();
}

Table GemmCase::multiply(const Operand& all_rows, const Operand& right,
                         const std::optional<Tensor>& addend) const {
  Table result(core::ceil_div(spec_.m, spec_.row_step), spec_.n);
  const Operand left = slice_rows(all_rows, 0, result.rows, spec_.row_step);
  if (!spec_.ends) {
    reference::gemm({left, right, result.view(), addend});
    return result;
  }
  std::vector<std::int32_t> sampled;
  for (const double end : support::values(ends.host())) {
    sampled.push_back(core::ceil_div(static_cast<std::int32_t>(end), spec_.row_step));
  }
  const Tensor view(sampled.data(), DType::i32, {}, {std::ssize(sampled)});
  reference::grouped_gemm({left, right, view, result.view(), addend});
  return result;
}

bool GemmCase::is_exact(Precision precision) const {
  const auto narrow = [](const MatrixSpec& m) { return m.low_scale >= 124 && m.high_scale <= 127; };
  if (precision == Precision::fast || !spec_.random || !narrow(spec_.x) || !narrow(spec_.w))
    return false;
  if (w.format().is_scaled()) return spec_.data == Data::ones;
  return spec_.data != Data::normal || (spec_.x.dtype == DType::mxfp4 && !spec_.bias);
}

std::vector<Expected> GemmCase::expect(Precision precision) const {
  std::vector<Expected> result(1);
  Expected& expected = result[0];
  expected.row_step = spec_.row_step;
  expected.want = multiply(x.host(), w.host(), if_present(bias.host()));
  if (is_exact(precision)) return result;

  double share = summation_error(spec_.k);
  double row_limit = 2e-5;
  const support::OwnedTensor x_magnitudes = x.magnitudes();
  if (precision == Precision::fast || spec_.x.dtype == DType::fp8) {
    const bool rounded = !x.format().is_quantized();
    share += 0x1p-6 + (rounded ? 0x1p-4 : 0);
    row_limit = rounded ? 4e-2 : 1e-3;
    if (rounded) add_share_of_row_maximum(x_magnitudes.view());
  }
  expected.slack =
      multiply(Tensor(x_magnitudes.view()), Tensor(w.magnitudes().view()), std::nullopt);
  for (std::size_t index = 0; index < expected.want.values.size(); ++index) {
    // The second term is for the bias, which split sums may add at any point.
    double& slack = expected.slack.values[index];
    slack = slack * share + std::abs(expected.want.values[index]) * summation_error(0);
  }
  // The limit is a statistical one, which needs enough terms and enough columns.
  if (spec_.random && spec_.n >= 64 && spec_.k >= 64) {
    expected.row_limit = row_limit + unit_roundoff(spec_.out);
  }
  return result;
}

}  // namespace nybl::test
