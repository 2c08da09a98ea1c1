#include "formats.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstdio>
#include <string>

#include "host.h"
#include "layers.h"
#include "nybl/reference.h"
#include "workloads.h"

namespace nybl::bench {
namespace {

using support::Matrix;
using support::OwnedTensor;

/// Enough copies that cycling through them reads memory.
struct Weights {
  Weights(const support::Format& format, std::int64_t n, std::int64_t k) {
    support::Random random(0);
    const Matrix plain = random_operand(format, {n, k}, random);
    support::Indices sampled;
    for (std::int64_t row = 0; row < n; row += kSampleStep) sampled.push_back(row);
    sample = support::widen(plain.rows(0, sampled).operand(), {std::ssize(sampled), k});
    copies.push_back(plain.packed());
    while (copies.size() * copies[0].bytes() < static_cast<std::size_t>(cold_bytes())) {
      copies.push_back(copies[0].copy_to({}));
    }
  }

  static constexpr std::int64_t kSampleStep = 61;
  OwnedTensor sample;
  std::vector<Matrix> copies;
};

/// The first row's sampled features, against float64.
void check(const GemmArgs& args, const Weights& w) {
  const Tensor& x = std::get<Tensor>(args.x);
  const OwnedTensor row(DType::f32, {1, x.shape[1]});
  for (std::int64_t k = 0; k < x.shape[1]; ++k) {
    support::set(row.view(), {0, k}, support::get(x, {0, k}));
  }
  const OwnedTensor expected(DType::f64, {1, w.sample.view().shape[0]});
  reference::gemm({Tensor(row.view()), Tensor(w.sample.view()), expected.view()});
  Tensor got = args.out;
  got.strides[1] = Weights::kSampleStep;
  expect_close(got, expected.view(), 2e-5);
}

/// `x` and `out` must outlive it.
Contender product(const Tensor& x, const Weights& w, const MutableTensor& out, Clock clock) {
  GemmArgs args{x, w.copies[0].operand(), out};
  const support::DeviceMemory workspace({}, workspace_size(args));
  gemm(args, {nullptr, workspace.buffer()});
  check(args, w);
  args.out.dtype = DType::bf16;
  const auto call = [args, workspace, &w](int index) mutable {
    args.w = w.copies[index % w.copies.size()].operand();
    gemm(args, {nullptr, workspace.buffer()});
  };
  const int copies = x.shape[0] <= 64 ? static_cast<int>(w.copies.size()) : 1;
  return timed(std::max(copies, kLeastCalls), call, clock);
}

struct Column {
  std::string name;
  support::Format format;
};

/// MXFP4, and the formats that should be about as fast.
std::vector<Column> four_bit_columns(std::int64_t k) {
  const int group = k % 128 == 0 ? 128 : 64;
  return {{"MXFP4, ms", DType::mxfp4},
          {"NVFP4", DType::nvfp4},
          {fmt::format("INT4, groups of {}", group), {DType::int4, {{1, group}, DType::bf16}}},
          {"INT4, groups of 32", DType::int4},
          {fmt::format("With zeros, {}", group), {DType::int4, {{1, group}, DType::bf16, true}}},
          {"With zeros, 32", {DType::int4, {{1, 32}, DType::bf16, true}}},
          {"FP16 scales", {DType::int4, {{1, group}, DType::f16}}},
          {"FP16 scales, zeros", {DType::int4, {{1, group}, DType::f16, true}}}};
}

void print_header(const char* first, const std::vector<Column>& columns) {
  fmt::print("Time over MXFP4's\n\n| {} |", first);
  for (const Column& column : columns) fmt::print(" {} |", column.name);
  fmt::print("\n|---|");
  for (std::size_t i = 0; i < columns.size(); ++i) fmt::print("---|");
  fmt::print("\n");
}

void print_row(std::int64_t rows, const std::vector<Race>& results) {
  fmt::print("| {} | {:.3g} |", rows, results[0].seconds * 1e3);
  for (std::size_t i = 1; i < results.size(); ++i) fmt::print(" {:.2f} |", results[i].ratio);
  fmt::print("\n");
  std::fflush(stdout);
}

}  // namespace

void compare_formats(const std::vector<std::int64_t>& ms, std::int64_t n, std::int64_t k,
                     int rounds, Clock clock) {
  std::vector<Column> columns = four_bit_columns(k);
  columns.push_back({"FP8", DType::fp8});
  print_header("M", columns);
  std::vector<Weights> weights;
  weights.reserve(columns.size());
  for (const Column& column : columns) weights.emplace_back(column.format, n, k);
  support::Random random(1);
  for (const std::int64_t m : ms) {
    const Matrix x = Matrix::random(DType::bf16, {m, k}, random);
    const OwnedTensor out(DType::f32, {m, n});
    std::vector<Contender> contenders;
    contenders.reserve(weights.size());
    for (const Weights& w : weights)
      contenders.push_back(product(x.tensor(), w, out.view(), clock));
    print_row(m, race(contenders, rounds));
  }
}

void compare_layers(const std::vector<std::int64_t>& tokens, std::int64_t width, int rounds,
                    Clock clock) {
  const std::vector<Column> columns = four_bit_columns(width);
  print_header("Tokens", columns);
  std::vector<Experts> layers;
  layers.reserve(columns.size());
  for (const Column& column : columns) layers.emplace_back(column.format, width);
  for (const std::int64_t count : tokens) {
    std::vector<Contender> contenders;
    contenders.reserve(layers.size());
    for (const Experts& experts : layers) contenders.push_back(expert_layer(experts, count, clock));
    print_row(count, race(contenders, rounds));
  }
}

}  // namespace nybl::bench
