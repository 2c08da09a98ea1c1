// The shared test cases, on the emulated device.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdint>
#include <ostream>
#include <string>
#include <vector>

#include "hip_double.h"
#include "tests/support/device_test.h"
#include "tests/support/gemm_case.h"

namespace nybl::test {

using hip_double::machine;

inline constexpr Device kRocm{DeviceType::rocm, 0};

/// Random codes with scales from 124 to 127, and whole biases: only the exact result passes.
GemmSpec exact(std::int64_t m, std::int64_t n, std::int64_t k, Storage w = Storage::plain);
/// The same for any type of x. Floats are small whole numbers.
GemmSpec exact(DType x, std::int64_t m, std::int64_t n, std::int64_t k, Storage w = Storage::plain);
/// Every value is 1.
GemmSpec ones(std::int64_t m, std::int64_t n, std::int64_t k);

/// From now on kernels may touch the elements of `tensor`, and not one byte between them.
void fence(const Tensor& tensor, bool writable);

class FencedGemm : public GemmCase {
 public:
  explicit FencedGemm(const GemmSpec& spec, Device device = kRocm);
};

/// One compiled GEMM.
struct GemmKernel {
  DType x;
  int m;
  int n;
  int split_k = 1;  ///< Among its own waves.

  int tile_k() const { return x == DType::mxfp4 ? 256 : 128; }
  Options options(int slices = 1) const { return {.config = {m, n, tile_k(), split_k * slices}}; }
  std::string label() const;
  std::string symbol() const { return "nybl_gemm_" + label(); }
};

std::ostream& operator<<(std::ostream& out, const GemmKernel& kernel);

/// All of them, or those that `keep` accepts.
std::vector<GemmKernel> kernels(bool (*keep)(const GemmKernel&) = nullptr);

/// The names of the kernels launched so far, which are then forgotten.
std::vector<std::string> take_launches();

class Gfx950 : public testing::Test {
 protected:
  void SetUp() override { GuardedMemory::without_gpu_bands = true; }
  void TearDown() override { machine() = {}; }
};

class EveryTile : public Gfx950, public testing::WithParamInterface<GemmKernel> {};

}  // namespace nybl::test
