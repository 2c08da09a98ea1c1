// The workload for `gemm` and `grouped_gemm`.
#include "nybl/gemm.h"

#include <cmath>

#include "cli/workload.h"

namespace nybl::cli {
namespace {

class GemmWorkload final : public Workload {
 public:
  GemmWorkload(const GemmRequest& request, const Settings& settings)
      : request_(request), packed_(settings.pack), supplier_(settings) {
    const auto [m, n, k] = request.extents;
    Shape w_shape{n, k};
    group_rows_ = {m};
    rows_ = m;
    if (request.routed) {
      const support::Router router(m, *request.routed, supplier_.random);
      group_rows_ = router.rows_per_expert;
      used_groups_ = router.used_experts();
      rows_ = m * request.routed->top_k;
      ends_ = supplier_.upload(router.ends);
      w_shape.insert(w_shape.begin(), request.routed->experts);
    }
    const Types& types = request.types;
    out_ = supplier_.output(types.out, {rows_, n});
    x_ = supplier_.draw(types.x, {rows_, k}, request.distribution, request.x_order);
    w_ = supplier_.draw(types.w, w_shape, request.distribution, request.w_order, settings.pack);
    if (request.bias) bias_ = supplier_.draw(DType::f32, {n}, {typical()});
  }

  Summary summary() const override {
    const auto [m, n, k] = request_.extents;
    const auto stored = static_cast<double>(w_.host().bytes());
    Summary summary{
        .operation = request_.routed ? "grouped_gemm" : "gemm",
        .sizes = {{"m", rows_}, {"n", n}, {"k", k}},
        .types = request_.types,
        .packed = packed_,
        .flops = 2.0 * rows_ * n * k,
        .activation_bytes = static_cast<double>(x_.host().bytes() + out_.memory().size()),
        .weight_bytes = stored * used_groups_ / group_rows_.size(),
        .stored_bytes = stored};
    if (request_.routed) {
      summary.sizes.emplace_back("experts", request_.routed->experts);
      summary.sizes.emplace_back("used_experts", used_groups_);
    }
    return summary;
  }

  std::vector<Config> configs() override {
    return request_.routed ? nybl::configs(grouped(0)) : nybl::configs(dense(0));
  }

  std::size_t workspace_size(const Options& options) override {
    if (request_.routed) return nybl::workspace_size(grouped(0), options);
    return nybl::workspace_size(dense(0), options);
  }

  std::vector<Step> explain(const Options& options) override {
    return request_.routed ? nybl::explain(grouped(0), options) : nybl::explain(dense(0), options);
  }

  TuningKey tuning_key(const Options& options) override {
    return request_.routed ? nybl::tuning_key(grouped(0), options)
                           : nybl::tuning_key(dense(0), options);
  }

  support::Work call(int copy, const Context& context, const Options& options) override {
    if (request_.routed) return [=, args = grouped(copy)] { grouped_gemm(args, context, options); };
    return [=, args = dense(copy)] { gemm(args, context, options); };
  }

  void reset() override { out_.memory().fill(kPoison); }

  Expectation expect(Precision precision) override {
    const auto [m, n, k] = request_.extents;
    const std::int64_t budget = kCheckBudget / std::max<std::int64_t>(used_groups_, 1);
    ExpectedOutput output{.out = out_};
    std::int64_t first_row = 0;
    for (std::int64_t group = 0; group < std::ssize(group_rows_); ++group) {
      const Extents extents{group_rows_[group], n, k};
      output.samples.push_back(sample_product(x_.host(), w_.host(), group, first_row, extents,
                                              budget, supplier_.random));
      if (request_.bias) add_bias(output.samples.back());
      first_row += extents.m;
    }
    if (is_exact(precision)) return {.outputs = {output}, .metric = Metric::difference};
    const Types& types = request_.types;
    return {.outputs = {output},
            .tolerance = product_tolerance(types.x.dtype, precision, k) + unit_roundoff(types.out),
            .typical = typical()};
  }

 private:
  double typical() const {
    const Distribution& drawn = request_.distribution;
    return drawn.root_mean_square(request_.types.x.dtype) *
           drawn.root_mean_square(request_.types.w.dtype) * std::sqrt(request_.extents.k);
  }

  /// Whether the library promises the float64 result, rounded once.
  bool is_exact(Precision precision) const {
    const auto [low, high] = request_.distribution.scales;
    return precision == Precision::full && request_.types.x.dtype == DType::mxfp4 &&
           !request_.bias && low >= 124 && high <= 127;
  }

  void add_bias(const Sample& sample) const {
    const MutableTensor& expected = sample.expected.view();
    for (std::int64_t col = 0; col < std::ssize(sample.cols); ++col) {
      const double bias = support::get(bias_.host().tensor(), {sample.cols[col]});
      for (std::int64_t row = 0; row < std::ssize(sample.rows); ++row) {
        support::set(expected, {row, col}, support::get(expected, {row, col}) + bias);
      }
    }
  }

  GemmArgs dense(int copy) {
    return {.x = x_.operand(),
            .w = w_.operand(copy),
            .out = out_.view(),
            .bias = request_.bias ? std::optional(bias_.tensor()) : std::nullopt};
  }

  GroupedGemmArgs grouped(int copy) {
    return {.x = x_.operand(), .w = w_.operand(copy), .ends = ends_.tensor(), .out = out_.view()};
  }

  GemmRequest request_;
  bool packed_;
  Supplier supplier_;
  Indices group_rows_;
  std::int64_t rows_ = 0;
  std::int64_t used_groups_ = 1;
  Input x_;
  Input w_;
  Input bias_;
  Input ends_;
  OwnedTensor out_;
};

}  // namespace

std::unique_ptr<Workload> make_workload(const GemmRequest& request, const Settings& settings) {
  return std::make_unique<GemmWorkload>(request, settings);
}

}  // namespace nybl::cli
