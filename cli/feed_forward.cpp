// The workload for `swiglu`, and for `route` followed by `moe`.
#include "nybl/feed_forward.h"

#include <algorithm>
#include <array>

#include "cli/workload.h"
#include "nybl/reference.h"

namespace nybl::cli {
namespace {

class FeedForwardWorkload final : public Workload {
 public:
  FeedForwardWorkload(const FeedForwardRequest& request, const Settings& settings)
      : request_(request), model_(request.model), packed_(settings.pack), supplier_(settings) {
    const Shape x_shape{request.tokens, model_.hidden};
    if (is_moe()) {
      router_ = {request.tokens, {model_.experts, model_.top_k, model_.routing}, supplier_.random};
      logits_ = supplier_.upload(router_.logits);
      ids_ = supplier_.output(DType::i32, {request.tokens, model_.top_k});
      shares_ = supplier_.output(DType::f32, {request.tokens, model_.top_k});
    }
    x_ = supplier_.draw(request.types.x, x_shape);
    out_ = supplier_.output(request.types.out, x_shape);
    for (int part = model_.gated ? kGate : kUp; part < kParts; ++part) {
      Shape shape{model_.width, model_.hidden};
      if (part == kDown) std::swap(shape[0], shape[1]);
      if (is_moe()) shape.insert(shape.begin(), model_.experts);
      weights_[part] =
          supplier_.draw(request.types.w, shape, Distribution::of_weights(shape.back()),
                         Order::row_major, settings.pack);
      shape.pop_back();
      if (model_.biases) biases_[part] = supplier_.draw(request.types.x, shape, {0.25});
    }
  }

  Summary summary() const override {
    Summary summary{
        .operation = is_moe() ? "moe" : "swiglu",
        .sizes = {{"tokens", request_.tokens}, {"hidden", model_.hidden}, {"width", model_.width}},
        .activation = model_.activation.kind,
        .gated = model_.gated,
        .types = request_.types,
        .packed = packed_,
        .flops = 2.0 * request_.tokens * multiplications_per_token(),
        .activation_bytes = static_cast<double>(x_.host().bytes() + out_.memory().size())};
    for (const Input& weight : weights_) summary.stored_bytes += weight.host().bytes();
    summary.weight_bytes = summary.stored_bytes;
    if (is_moe()) {
      summary.sizes.emplace_back("experts", model_.experts);
      summary.sizes.emplace_back("top_k", model_.top_k);
      summary.sizes.emplace_back("used_experts", router_.used_experts());
      summary.weight_bytes *= static_cast<double>(router_.used_experts()) / model_.experts;
    }
    return summary;
  }

  std::vector<Config> configs() override {
    return is_moe() ? nybl::configs(routed(0)) : nybl::configs(dense(0));
  }

  std::vector<Config> down_configs() override {
    const Operand down = layer_on_device(0).down;
    const std::int64_t rows = request_.tokens * (is_moe() ? model_.top_k : 1);
    const auto floats = [&](std::int64_t cols) {
      return MutableTensor(nullptr, x_.tensor().dtype, x_.tensor().device, {rows, cols});
    };
    const MutableTensor h = floats(model_.width), out = floats(model_.hidden);
    const Tensor ends(nullptr, DType::i32, h.device, {model_.experts});
    return is_moe() ? nybl::configs(GroupedGemmArgs{h, down, ends, out})
                    : nybl::configs(GemmArgs{h, down, out});
  }

  std::size_t workspace_size(const Options& options) override {
    if (is_moe()) return nybl::workspace_size(routed(0), options);
    return nybl::workspace_size(dense(0), options);
  }

  std::vector<Step> explain(const Options& options) override {
    return is_moe() ? nybl::explain(routed(0), options) : nybl::explain(dense(0), options);
  }

  TuningKey tuning_key(const Options& options) override {
    return is_moe() ? nybl::tuning_key(routed(0), options) : nybl::tuning_key(dense(0), options);
  }

  support::Work call(int copy, const Context& context, const Options& options) override {
    if (!is_moe()) return [=, args = dense(copy)] { swiglu(args, context, options); };
    const RouteArgs choice{.logits = logits_.tensor(),
                           .ids = ids_.view(),
                           .weights = shares_.view(),
                           .routing = model_.routing};
    return [=, args = routed(copy)] {
      route(choice, context.stream);
      moe(args, context, options);
    };
  }

  void reset() override {
    for (const OwnedTensor* output : {&out_, &ids_, &shares_}) output->memory().fill(kPoison);
  }

  Expectation expect(Precision precision) override {
    // An output needs all of its row's hidden values, so whole rows are sampled.
    const double affordable = kCheckBudget / std::max(multiplications_per_token(), 64.0);
    const auto count = std::max<std::int64_t>(static_cast<std::int64_t>(affordable), 3);
    Sample sample{.rows = sample_indices(0, request_.tokens, count, supplier_.random),
                  .cols = sample_indices(0, model_.hidden, model_.hidden, supplier_.random)};
    sample.expected = OwnedTensor(DType::f64, {std::ssize(sample.rows), model_.hidden});

    const Matrix x = x_.host().rows(0, sample.rows);
    const FeedForward ffn = layer([](Input& weight) { return weight.host().operand(); },
                                  [](Input& bias) { return Tensor(bias.host().tensor()); });
    if (is_moe()) {
      const Matrix ids = router_.ids.rows(0, sample.rows);
      const Matrix shares = router_.weights.rows(0, sample.rows);
      reference::moe({x.tensor(), ffn, ids.tensor(), shares.tensor(), sample.expected.view()});
    } else {
      reference::swiglu({x.tensor(), ffn, sample.expected.view()});
    }
    const double full = is_moe() ? 6e-3 : 4e-3;
    return {.outputs = {{out_, {sample}}},
            .tolerance = precision == Precision::fast ? 8e-2 : full,
            .typical = 1};
  }

 private:
  enum Part : std::uint8_t { kGate, kUp, kDown, kParts };

  bool is_moe() const { return model_.experts > 0; }

  double multiplications_per_token() const {
    return (model_.gated ? 3.0 : 2.0) * model_.hidden * model_.width *
           (is_moe() ? model_.top_k : 1);
  }

  FeedForward layer(const auto& weight_of, const auto& bias_of) {
    FeedForward ffn{.gate = std::nullopt,
                    .up = weight_of(weights_[kUp]),
                    .down = weight_of(weights_[kDown]),
                    .activation = model_.activation};
    if (model_.gated) ffn.gate = weight_of(weights_[kGate]);
    if (!model_.biases) return ffn;
    if (model_.gated) ffn.gate_bias = bias_of(biases_[kGate]);
    ffn.up_bias = bias_of(biases_[kUp]);
    ffn.down_bias = bias_of(biases_[kDown]);
    return ffn;
  }

  FeedForward layer_on_device(int copy) {
    return layer([=](Input& weight) { return weight.operand(copy); },
                 [](Input& bias) { return bias.tensor(); });
  }

  SwigluArgs dense(int copy) { return {x_.tensor(), layer_on_device(copy), out_.view()}; }

  MoeArgs routed(int copy) {
    return {x_.tensor(), layer_on_device(copy), ids_.view(), shares_.view(), out_.view()};
  }

  FeedForwardRequest request_;
  Model model_;
  bool packed_;
  Supplier supplier_;
  support::Router router_;
  Input x_;
  Input logits_;
  std::array<Input, kParts> weights_;
  std::array<Input, kParts> biases_;
  OwnedTensor ids_;
  OwnedTensor shares_;
  OwnedTensor out_;
};

}  // namespace

std::unique_ptr<Workload> make_workload(const FeedForwardRequest& request,
                                        const Settings& settings) {
  return std::make_unique<FeedForwardWorkload>(request, settings);
}

}  // namespace nybl::cli
