#include "workloads.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <vector>

#include "host.h"
#include "nybl/reference.h"

namespace nybl::bench {

using support::DeviceMemory;
using support::Matrix;
using support::OwnedTensor;
using support::Random;

Matrix random_operand(const support::Format& format, const support::Shape& shape, Random& random) {
  return Matrix::random(format, shape, random,
                        {.deviation = format.is_quantized() ? 0.02 : 1, .scales = {117, 120}});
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

}  // namespace nybl::bench
