#include "layers.h"

#include <algorithm>
#include <memory>
#include <numeric>
#include <utility>

#include "nybl/reference.h"
#include "support/router.h"
#include "workloads.h"

namespace nybl::bench {
namespace {

using support::DeviceMemory;
using support::Matrix;
using support::OwnedTensor;
using support::Random;

constexpr std::int64_t kExperts = 32;
constexpr std::int64_t kTopK = 4;
const Options kFast{.precision = Precision::fast};

/// Its draws of the router's logits reach enough experts to keep the weights out of the caches.
struct Layer {
  Layer(Experts held, std::int64_t tokens)
      : experts(std::move(held)),
        x(random_operand(DType::bf16, {tokens, experts.width}, random)),
        ids(DType::i32, {tokens, kTopK}),
        weights(DType::f32, {tokens, kTopK}),
        out(DType::bf16, {tokens, experts.width}) {
    const std::int64_t draws = tokens * kTopK < kExperts ? 16 : 1;
    const support::Router router(draws * tokens, {kExperts, kTopK}, random);
    support::Indices rows(tokens);
    while (std::ssize(logits) < draws) {
      std::iota(rows.begin(), rows.end(), std::ssize(logits) * tokens);
      logits.push_back(router.logits.rows(0, rows));
    }
  }

  FeedForward ffn(const std::vector<Matrix>& w) const {
    const Tensor bias = experts.bias.tensor();
    return {w[0].operand(), w[1].operand(), w[2].operand(), bias, bias, bias, {1.702F, 7, 1}};
  }

  MoeArgs args() const {
    return {x.tensor(), ffn(experts.packed), ids.view(), weights.view(), out.view()};
  }

  void choose(int draw) const { route({logits[draw].tensor(), ids.view(), weights.view()}); }

  void check(double tolerance) const {
    const OwnedTensor expected(DType::f64, {sample(x.tensor()).shape[0], experts.width});
    reference::moe({sample(x.tensor()), ffn(std::vector(3, experts.plain)), sample(ids.view()),
                    sample(weights.view()), expected.view()});
    expect_close(sample(out.view()), expected.view(), tolerance);
  }

  Random random{1};
  Experts experts;
  Matrix x;
  OwnedTensor ids;
  OwnedTensor weights;
  OwnedTensor out;
  std::vector<Matrix> logits;
};

/// The products that a layer's routings ask for, with gate and up as one matrix.
struct Products {
  explicit Products(Layer& layer)
      : out(DType::bf16, {layer.x.tensor().shape[0], 2 * kGptOssWidth}),
        calls(layer.logits.size()) {
    for (const std::int64_t features : {2 * kGptOssWidth, kGptOssWidth}) {
      const Matrix w = random_operand(DType::mxfp4, {features, kGptOssWidth}, layer.random);
      for (int expert = 0; expert < kExperts; ++expert) packed.push_back(w.packed());
    }
    for (int draw = 0; draw < std::ssize(calls); ++draw) {
      layer.choose(draw);
      const std::vector<double> ids = support::values(layer.ids.view());
      for (int i = 0; i < std::ssize(packed); ++i) {
        GemmArgs args{layer.x.tensor(), packed[i].operand(), out.view()};
        const std::int64_t rows = std::ranges::count(ids, i % kExperts);
        if (rows == 0) continue;
        std::get<Tensor>(args.x).shape[0] = rows;
        args.out.shape = {rows, std::get<Packed>(args.w).shape[0]};
        calls[draw].push_back(args);
        workspace_bytes = std::max(workspace_bytes, workspace_size(args, kFast));
        weight_bytes += packed[i].bytes() / static_cast<double>(calls.size());
      }
    }
  }

  OwnedTensor out;
  std::vector<Matrix> packed;
  std::vector<std::vector<GemmArgs>> calls;
  std::size_t workspace_bytes = 0;
  double weight_bytes = 0;
};

/// Times a layer, after checking its first draw.
Contender checked(const std::shared_ptr<Layer>& layer, const Options& options, Clock clock) {
  const DeviceMemory workspace({}, workspace_size(layer->args(), options));
  const auto run = [layer, workspace, options](int draw) {
    layer->choose(draw);
    moe(layer->args(), {nullptr, workspace.buffer()}, options);
  };
  run(0);
  layer->check(options.precision == Precision::fast ? 8e-2 : 6e-3);
  return timed(static_cast<int>(layer->logits.size()), run, clock);
}

}  // namespace

Experts::Experts(const support::Format& format, std::int64_t width) : width(width) {
  Random random(0);
  plain = random_operand(format, {kExperts, width, width}, random);
  bias = random_operand(DType::bf16, {kExperts, width}, random);
  packed = {plain.packed(), plain.packed(), plain.packed()};
}

Contender expert_layer(const Experts& experts, std::int64_t tokens, Clock clock) {
  return checked(std::make_shared<Layer>(experts, tokens), {}, clock);
}

ExpertLayer gpt_oss_layer(std::int64_t tokens) {
  const auto layer = std::make_shared<Layer>(Experts(DType::mxfp4, kGptOssWidth), tokens);
  const auto products = std::make_shared<Products>(*layer);
  const DeviceMemory workspace({}, products->workspace_bytes);
  const auto run_products = [layer, products, workspace](int draw) {
    for (const GemmArgs& args : products->calls[draw]) {
      gemm(args, {nullptr, workspace.buffer()}, kFast);
    }
  };
  return {checked(layer, kFast, Clock::wall),
          timed(static_cast<int>(layer->logits.size()), run_products), products->weight_bytes,
          2.0 * tokens * kTopK * 3 * kGptOssWidth * kGptOssWidth,
          explain(products->calls[0][0], kFast).at(0).tier};
}

}  // namespace nybl::bench
