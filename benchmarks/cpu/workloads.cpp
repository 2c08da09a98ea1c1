#include "workloads.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <memory>
#include <stdexcept>
#include <vector>

#include "nybl/reference.h"
#include "support/random.h"

namespace nybl::bench {
namespace {

using support::OwnedTensor;
using support::Random;
using support::Shape;

constexpr std::int64_t kColdBytes = 200'000'000;

OwnedTensor normal(DType dtype, const Shape& shape, Random& random) {
  OwnedTensor tensor(dtype, shape);
  random.fill_normal(tensor);
  return tensor;
}

/// MXFP4 values are small enough for a feed-forward block not to reach its limit.
OwnedOperand random_operand(DType dtype, Shape shape, Random& random) {
  if (dtype != DType::mxfp4) return {normal(dtype, shape, random), {}, false};
  const std::int64_t k = shape.back();
  shape.back() = k / 2;
  const OwnedTensor codes(DType::u8, shape);
  shape.back() = (k + 31) / 32;
  const OwnedTensor scales(DType::u8, shape);
  random.fill_bytes(codes);
  random.fill_integers(scales, 117, 120);
  return {codes, scales, true};
}

struct Memory {
  explicit Memory(std::size_t size)
      : owner(DType::u8, {static_cast<std::int64_t>(size)}), buffer{owner.view().data, size} {}

  OwnedTensor owner;
  Buffer buffer;
};

struct OwnedPacked {
  explicit OwnedPacked(const Operand& w) : memory(packed_size(w)), view(pack(w, memory.buffer)) {}

  Memory memory;
  Packed view;
};

/// The first and the last row.
template <class View>
View sample(View view) {
  view.strides[0] *= std::max<std::int64_t>(1, view.shape[0] - 1);
  view.shape[0] = std::min<std::int64_t>(2, view.shape[0]);
  return view;
}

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

constexpr std::int64_t kExperts = 32;
constexpr std::int64_t kTopK = 4;
constexpr std::int64_t kWidth = 2880;
const Options kFast{.precision = Precision::fast};

/// Its draws of the router's logits reach enough experts to keep the weights out of the caches.
struct Layer {
  explicit Layer(std::int64_t tokens)
      : x(normal(DType::bf16, {tokens, kWidth}, random)),
        ids(DType::i32, {tokens, kTopK}),
        weights(DType::f32, {tokens, kTopK}),
        out(DType::bf16, {tokens, kWidth}) {
    for (int i = 0; i < 3; ++i) {
      plain.push_back(random_operand(DType::mxfp4, {kExperts, kWidth, kWidth}, random));
      packed.emplace_back(plain.back().view());
      biases.push_back(normal(DType::bf16, {kExperts, kWidth}, random));
    }
    const OwnedTensor popularity = normal(DType::f32, {kExperts}, random);
    for (int draw = 0; draw < (tokens * kTopK < kExperts ? 16 : 1); ++draw) {
      const OwnedTensor& drawn = logits.emplace_back(DType::f32, Shape{tokens, kExperts});
      for (std::int64_t i = 0; i < tokens * kExperts; ++i) {
        support::set(drawn.view(), {i / kExperts, i % kExperts},
                     random.normal() + 0.5 * support::get(popularity.view(), {i % kExperts}));
      }
    }
  }

  FeedForward ffn(const Operand& gate, const Operand& up, const Operand& down) const {
    return {gate, up, down, biases[0].view(), biases[1].view(), biases[2].view(), {1.702F, 7, 1}};
  }

  MoeArgs args() const {
    return {x.view(), ffn(packed[0].view, packed[1].view, packed[2].view), ids.view(),
            weights.view(), out.view()};
  }

  void choose(int draw) const { route({logits[draw].view(), ids.view(), weights.view()}); }

  void check() const {
    const OwnedTensor expected(DType::f64, {sample(x.view()).shape[0], kWidth});
    reference::moe({sample(x.view()), ffn(plain[0].view(), plain[1].view(), plain[2].view()),
                    sample(ids.view()), sample(weights.view()), expected.view()});
    expect_close(sample(out.view()), expected.view(), 8e-2);
  }

  Random random{1};
  OwnedTensor x;
  OwnedTensor ids;
  OwnedTensor weights;
  OwnedTensor out;
  std::vector<OwnedOperand> plain;
  std::vector<OwnedPacked> packed;
  std::vector<OwnedTensor> biases;
  std::vector<OwnedTensor> logits;
};

/// The products that a layer's routings ask for, with gate and up as one matrix.
struct Products {
  explicit Products(Layer& layer)
      : out(DType::bf16, {layer.x.view().shape[0], 2 * kWidth}), calls(layer.logits.size()) {
    for (const std::int64_t features : {2 * kWidth, kWidth}) {
      const OwnedOperand w = random_operand(DType::mxfp4, {features, kWidth}, layer.random);
      for (int expert = 0; expert < kExperts; ++expert) packed.emplace_back(w.view());
    }
    for (int draw = 0; draw < std::ssize(calls); ++draw) {
      layer.choose(draw);
      const std::vector<double> ids = support::values(layer.ids.view());
      for (int i = 0; i < std::ssize(packed); ++i) {
        GemmArgs args{layer.x.view(), packed[i].view, out.view()};
        const std::int64_t rows = std::ranges::count(ids, i % kExperts);
        if (rows == 0) continue;
        std::get<Tensor>(args.x).shape[0] = rows;
        args.out.shape = {rows, packed[i].view.shape[0]};
        calls[draw].push_back(args);
        workspace_bytes = std::max(workspace_bytes, workspace_size(args, kFast));
        weight_bytes += packed[i].memory.buffer.bytes / static_cast<double>(calls.size());
      }
    }
  }

  OwnedTensor out;
  std::vector<OwnedPacked> packed;
  std::vector<std::vector<GemmArgs>> calls;
  std::size_t workspace_bytes = 0;
  double weight_bytes = 0;
};

}  // namespace

Operand OwnedOperand::view() const {
  if (mxfp4) return MXFP4{values.view(), scales.view()};
  return Tensor(values.view());
}

Gemm::Gemm(GemmShape shape, DType x_type, DType w_type) : shape(shape) {
  Random random(0);
  x = random_operand(x_type, {shape.m, shape.k}, random);
  w = random_operand(w_type, {shape.n, shape.k}, random);
}

std::int64_t Gemm::weight_bytes() const { return shape.n * shape.k * (w.mxfp4 ? 17 : 64) / 32; }

int Gemm::copies() const {
  return shape.m <= 4 ? static_cast<int>(kColdBytes / weight_bytes() + 1) : 1;
}

void Gemm::check(const Tensor& out, double tolerance) const {
  const OwnedTensor expected(DType::f64, {sample(out).shape[0], shape.n});
  Operand rows = Tensor(sample(x.values.view()));
  if (x.mxfp4) rows = MXFP4{sample(x.values.view()), sample(x.scales.view())};
  reference::gemm({rows, w.view(), expected.view()});
  expect_close(sample(out), expected.view(), tolerance);
}

Contender nybl_gemm(const Gemm& problem, const Options& options, bool packed) {
  const OwnedTensor out(DType::f32, {problem.shape.m, problem.shape.n});
  std::vector<OwnedPacked> packed_copies;
  std::vector<OwnedOperand> plain_copies;
  std::vector<GemmArgs> calls;
  for (int copy = 0; copy < problem.copies(); ++copy) {
    Operand w;
    if (packed) {
      w = packed_copies.emplace_back(problem.w.view()).view;
    } else {
      OwnedOperand& plain = plain_copies.emplace_back(problem.w);
      plain.values = plain.values.copy_to({});
      w = plain.view();
    }
    calls.push_back({problem.x.view(), w, out.view()});
  }
  const Memory workspace(workspace_size(calls[0], options));
  // Operands are captured to keep their memory alive.
  const auto call = [calls, workspace, options, out, problem, packed_copies,
                     plain_copies](int copy) {
    gemm(calls[copy], {nullptr, workspace.buffer}, options);
  };
  call(0);
  problem.check(out.view(), options.precision == Precision::fast ? 4e-2 : 2e-5);
  return timed(problem.copies(), call);
}

ExpertLayer gpt_oss_layer(std::int64_t tokens) {
  const auto layer = std::make_shared<Layer>(tokens);
  const auto products = std::make_shared<Products>(*layer);
  const Memory workspace(std::max(workspace_size(layer->args(), kFast), products->workspace_bytes));
  const auto run_layer = [layer, workspace](int draw) {
    layer->choose(draw);
    moe(layer->args(), {nullptr, workspace.buffer}, kFast);
  };
  const auto run_products = [layer, products, workspace](int draw) {
    for (const GemmArgs& args : products->calls[draw]) {
      gemm(args, {nullptr, workspace.buffer}, kFast);
    }
  };
  run_layer(0);
  layer->check();
  const int draws = static_cast<int>(layer->logits.size());
  return {timed(draws, run_layer), timed(draws, run_products), products->weight_bytes,
          2.0 * tokens * kTopK * 3 * kWidth * kWidth};
}

}  // namespace nybl::bench
