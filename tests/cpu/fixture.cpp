#include "fixture.h"

#include <cmath>

#include "nybl/reference.h"

namespace nybl::cpu_test {
namespace {

std::int64_t rows_of(const Operand& operand) {
  return std::visit(
      [](const auto& held) {
        if constexpr (requires { held.codes; }) {
          return held.codes.shape[0];
        } else if constexpr (requires { held.values; }) {
          return held.values.shape[0];
        } else {
          return held.shape[0];
        }
      },
      operand);
}

}  // namespace

void* Buffers::bytes(std::size_t count, std::size_t alignment) {
  const std::size_t offset = guard_ == Guard::before ? alignment : 0;
  return buffers_.emplace_back(Device{}, count, offset, alignment).data();
}

MutableTensor Buffers::matrix(DType dtype, std::int64_t rows, std::int64_t cols, bool transposed) {
  const int size = dtype == DType::u8 ? 1 : dtype == DType::f32 ? 4 : 2;
  MutableTensor view(bytes(rows * cols * size, size), dtype, {}, {rows, cols});
  if (transposed) view.strides = {1, rows};
  return view;
}

void fill(const MutableTensor& matrix,
          const std::function<double(std::int64_t row, std::int64_t col)>& value) {
  for (std::int64_t row = 0; row < matrix.shape[0]; ++row) {
    for (std::int64_t col = 0; col < matrix.shape[1]; ++col) {
      support::set(matrix, {row, col}, value(row, col));
    }
  }
}

Operand random_operand(Buffers& memory, support::Random& random, DType dtype, std::int64_t rows,
                       std::int64_t cols, bool transposed) {
  if (dtype != DType::mxfp4) {
    const MutableTensor values = memory.matrix(dtype, rows, cols, transposed);
    fill(values, [&](auto, auto) { return random.normal(); });
    return Tensor(values);
  }
  const MutableMXFP4 q{memory.matrix(DType::u8, rows, cols / 2, transposed),
                       memory.matrix(DType::u8, rows, (cols + 31) / 32, transposed)};
  fill(q.codes, [&](auto, auto) { return random.integer(0, 255); });
  fill(q.scales, [&](auto, auto) { return random.integer(120, 134); });
  return MXFP4(q);
}

std::vector<double> multiply(Buffers& memory, const Operand& x, const Operand& w,
                             const Options& options) {
  const GemmArgs args{x, w, memory.matrix(DType::f32, rows_of(x), rows_of(w))};
  gemm(args, {nullptr, memory.buffer(workspace_size(args, options))}, options);
  return support::values(args.out);
}

std::vector<double> expected_product(const Operand& x, const Operand& w) {
  std::vector<double> out(rows_of(x) * rows_of(w));
  reference::gemm({x, w, {out.data(), DType::f64, {}, {rows_of(x), rows_of(w)}}});
  return out;
}

std::vector<double> elements_of(Buffers& memory, const Operand& operand) {
  const auto* q = std::get_if<MXFP4>(&operand);
  if (q == nullptr) return support::values(std::get<Tensor>(operand));
  const MutableTensor out = memory.matrix(DType::f32, q->codes.shape[0], 2 * q->codes.shape[1]);
  dequantize(*q, out);
  return support::values(out);
}

testing::AssertionResult is_within_bound(Buffers& memory, const Operand& x, const Operand& w,
                                         std::int64_t k) {
  const std::vector<double> got = multiply(memory, x, w);
  const std::vector<double> expected = expected_product(x, w);
  const std::vector<double> xs = elements_of(memory, x);
  const std::vector<double> ws = elements_of(memory, w);
  const std::size_t n = ws.size() / k;
  for (std::size_t i = 0; i < got.size(); ++i) {
    double size = 0;
    for (int j = 0; j < k; ++j) size += std::abs(xs[i / n * k + j] * ws[i % n * k + j]);
    if (std::abs(got[i] - expected[i]) <= (k + 8) * (0x1p-23 * size + 0x1p-150)) continue;
    return testing::AssertionFailure()
           << "[" << i / n << ", " << i % n << "]: " << got[i] << " for " << expected[i];
  }
  return testing::AssertionSuccess();
}

}  // namespace nybl::cpu_test
