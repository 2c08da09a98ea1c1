#include "workloads.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <memory>
#include <numeric>
#include <stdexcept>
#include <vector>

#include "host.h"
#include "nybl/reference.h"
#include "support/router.h"

namespace nybl::bench {
namespace {

using support::DeviceMemory;
using support::Matrix;
using support::OwnedTensor;
using support::Random;

/// MXFP4 values are small enough for a feed-forward block not to reach its limit.
Matrix random_operand(DType format, const support::Shape& shape, Random& random) {
  return Matrix::random(format, shape, random, {.scales = {117, 120}});
}

/// The first and the last row.
template <class View>
View sample(View view) {
  view.strides[0] *= std::max<std::int64_t>(1, view.shape[0] - 1);
  view.shape[0] = std::min<std::int64_t>(2, view.shape[0]);
  return view;
}

constexpr std::int64_t kExperts = 32;
constexpr std::int64_t kTopK = 4;
constexpr std::int64_t kWidth = 2880;
const Options kFast{.precision = Precision::fast};

/// Its draws of the router's logits reach enough experts to keep the weights out of the caches.
struct Layer {
  explicit Layer(std::int64_t tokens)
      : x(random_operand(DType::bf16, {tokens, kWidth}, random)),
        ids(DType::i32, {tokens, kTopK}),
        weights(DType::f32, {tokens, kTopK}),
        out(DType::bf16, {tokens, kWidth}) {
    for (int i = 0; i < 3; ++i) {
      plain.push_back(random_operand(DType::mxfp4, {kExperts, kWidth, kWidth}, random));
      packed.push_back(plain.back().packed());
      biases.push_back(random_operand(DType::bf16, {kExperts, kWidth}, random));
    }
    const std::int64_t draws = tokens * kTopK < kExperts ? 16 : 1;
    const support::Router router(draws * tokens, {kExperts, kTopK}, random);
    support::Indices rows(tokens);
    while (std::ssize(logits) < draws) {
      std::iota(rows.begin(), rows.end(), std::ssize(logits) * tokens);
      logits.push_back(router.logits.rows(0, rows));
    }
  }

  FeedForward ffn(const std::vector<Matrix>& w) const {
    return {w[0].operand(),     w[1].operand(),     w[2].operand(), biases[0].tensor(),
            biases[1].tensor(), biases[2].tensor(), {1.702F, 7, 1}};
  }

  MoeArgs args() const { return {x.tensor(), ffn(packed), ids.view(), weights.view(), out.view()}; }

  void choose(int draw) const { route({logits[draw].tensor(), ids.view(), weights.view()}); }

  void check() const {
    const OwnedTensor expected(DType::f64, {sample(x.tensor()).shape[0], kWidth});
    reference::moe({sample(x.tensor()), ffn(plain), sample(ids.view()), sample(weights.view()),
                    expected.view()});
    expect_close(sample(out.view()), expected.view(), 8e-2);
  }

  Random random{1};
  Matrix x;
  OwnedTensor ids;
  OwnedTensor weights;
  OwnedTensor out;
  std::vector<Matrix> plain;
  std::vector<Matrix> packed;
  std::vector<Matrix> biases;
  std::vector<Matrix> logits;
};

/// The products that a layer's routings ask for, with gate and up as one matrix.
struct Products {
  explicit Products(Layer& layer)
      : out(DType::bf16, {layer.x.tensor().shape[0], 2 * kWidth}), calls(layer.logits.size()) {
    for (const std::int64_t features : {2 * kWidth, kWidth}) {
      const Matrix w = random_operand(DType::mxfp4, {features, kWidth}, layer.random);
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

}  // namespace

void expect_close(const Tensor& got, const Tensor& expected, double tolerance) {
  for (std::int64_t row = 0; row < expected.shape[0]; ++row) {
    double error = 0;
    double norm = 0;
    for (std::int64_t col = 0; col < expected.shape[1]; ++col) {
      const double value = support::get(expected, {row, col});
      error += std::pow(support::get(got, {row, col}) - value, 2);
      norm += value * value;
    }
    if (const double relative = std::sqrt(error / norm); !(relative <= tolerance)) {
      throw std::runtime_error(fmt::format("wrong result: error {} > {}", relative, tolerance));
    }
  }
}

Gemm::Gemm(GemmShape shape, DType x_type, DType w_type) : shape(shape) {
  Random random(0);
  x = random_operand(x_type, {shape.m, shape.k}, random);
  w = random_operand(w_type, {shape.n, shape.k}, random);
}

std::int64_t Gemm::weight_bytes() const { return static_cast<std::int64_t>(w.bytes()); }

std::int64_t Gemm::cycled_bytes() const { return shape.m <= 64 ? cold_bytes() : 0; }

int Gemm::copies() const { return static_cast<int>(cycled_bytes() / weight_bytes() + 1); }

std::string Gemm::tier(const Options& options) const {
  const MutableTensor out(nullptr, DType::f32, {}, {shape.m, shape.n});
  return explain(GemmArgs{x.operand(), w.operand(), out}, options).at(0).tier;
}

void Gemm::check(const Tensor& out, double tolerance) const {
  const Matrix rows =
      x.rows(0, shape.m > 1 ? support::Indices{0, shape.m - 1} : support::Indices{0});
  const OwnedTensor expected(DType::f64, {sample(out).shape[0], shape.n});
  reference::gemm({rows.operand(), w.operand(), expected.view()});
  expect_close(sample(out), expected.view(), tolerance);
}

Contender nybl_gemm(const Gemm& problem, const Options& options, bool packed) {
  const OwnedTensor out(DType::f32, {problem.shape.m, problem.shape.n});
  std::vector<Matrix> copies;
  std::vector<GemmArgs> calls;
  for (int copy = 0; copy < problem.copies(); ++copy) {
    copies.push_back(packed ? problem.w.packed() : problem.w.copy_to({}));
    calls.push_back({problem.x.operand(), copies.back().operand(), out.view()});
  }
  const DeviceMemory workspace({}, workspace_size(calls[0], options));
  gemm(calls[0], {nullptr, workspace.buffer()}, options);
  problem.check(out.view(), options.precision == Precision::fast ? 4e-2 : 2e-5);

  // FP32 showed the sums' error. BF16 is what a model asks for, and what torch writes.
  for (GemmArgs& args : calls) args.out.dtype = DType::bf16;
  // Operands are captured to keep their memory alive.
  return timed(std::max(problem.copies(), kLeastCalls),
               [calls, workspace, options, out, problem, copies](int call) {
                 gemm(calls[call % calls.size()], {nullptr, workspace.buffer()}, options);
               });
}

ExpertLayer gpt_oss_layer(std::int64_t tokens) {
  const auto layer = std::make_shared<Layer>(tokens);
  const auto products = std::make_shared<Products>(*layer);
  const DeviceMemory workspace(
      {}, std::max(workspace_size(layer->args(), kFast), products->workspace_bytes));
  const auto run_layer = [layer, workspace](int draw) {
    layer->choose(draw);
    moe(layer->args(), {nullptr, workspace.buffer()}, kFast);
  };
  const auto run_products = [layer, products, workspace](int draw) {
    for (const GemmArgs& args : products->calls[draw]) {
      gemm(args, {nullptr, workspace.buffer()}, kFast);
    }
  };
  run_layer(0);
  layer->check();
  const int draws = static_cast<int>(layer->logits.size());
  return {timed(draws, run_layer), timed(draws, run_products), products->weight_bytes,
          2.0 * tokens * kTopK * 3 * kWidth * kWidth,
          explain(products->calls[0][0], kFast).at(0).tier};
}

}  // namespace nybl::bench
