// Quantises a weight matrix to MXFP4, packs it once, and multiplies by it on the CPU.
// On a GPU the calls are the same, with device pointers, a CUDA `Device` and a stream.
#include <nybl/nybl.h>

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <random>
#include <vector>

namespace {

constexpr std::int64_t kTokens = 5;
constexpr std::int64_t kOutputs = 256;
constexpr std::int64_t kInputs = 2880;

std::vector<float> random_floats(std::int64_t count, std::mt19937& generator) {
  std::normal_distribution<float> normal;
  std::vector<float> values(count);
  for (float& value : values) value = normal(generator);
  return values;
}

/// How far `y` is from x·wᵀ, relative to that product's size.
double relative_error(const std::vector<float>& y, const std::vector<float>& x,
                      const std::vector<float>& w) {
  double error = 0;
  double norm = 0;
  for (std::int64_t m = 0; m < kTokens; ++m) {
    for (std::int64_t n = 0; n < kOutputs; ++n) {
      double sum = 0;
      for (std::int64_t k = 0; k < kInputs; ++k) sum += x[m * kInputs + k] * w[n * kInputs + k];
      error += std::pow(y[m * kOutputs + n] - sum, 2);
      norm += sum * sum;
    }
  }
  return std::sqrt(error / norm);
}

}  // namespace

int main() {
  using nybl::DType;
  const nybl::Device cpu;
  std::mt19937 generator(1);
  const std::vector<float> x = random_floats(kTokens * kInputs, generator);
  const std::vector<float> w = random_floats(kOutputs * kInputs, generator);

  // The library allocates nothing: tensors are views of the caller's memory.
  std::vector<std::uint8_t> codes(kOutputs * kInputs / 2);
  std::vector<std::uint8_t> scales(kOutputs * kInputs / 32);
  const nybl::MutableMXFP4 quantized{{codes.data(), DType::u8, cpu, {kOutputs, kInputs / 2}},
                                     {scales.data(), DType::u8, cpu, {kOutputs, kInputs / 32}}};
  nybl::quantize({w.data(), DType::f32, cpu, {kOutputs, kInputs}}, quantized);

  std::vector<std::byte> storage(nybl::packed_size(quantized));
  const nybl::Packed packed = nybl::pack(quantized, {storage.data(), storage.size()});

  std::vector<float> y(kTokens * kOutputs);
  const nybl::GemmArgs args{.x = nybl::Tensor{x.data(), DType::f32, cpu, {kTokens, kInputs}},
                            .w = packed,
                            .out = {y.data(), DType::f32, cpu, {kTokens, kOutputs}}};
  std::vector<std::byte> workspace(nybl::workspace_size(args));
  nybl::gemm(args, {.workspace = {workspace.data(), workspace.size()}});

  std::vector<float> decoded(w.size());
  nybl::dequantize(quantized, {decoded.data(), DType::f32, cpu, {kOutputs, kInputs}});
  const double kernel_error = relative_error(y, x, decoded);
  std::printf("nybl %s: kernel error %.1e, with quantisation %.1e\n", nybl::version().c_str(),
              kernel_error, relative_error(y, x, w));
  return kernel_error <= 2e-5 ? 0 : 1;
}
