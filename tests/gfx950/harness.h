// The shared test cases, on the emulated device.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdint>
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
/// Every value is 1.
GemmSpec ones(std::int64_t m, std::int64_t n, std::int64_t k);

/// From now on kernels may touch the elements of `tensor`, and not one byte between them.
void fence(const Tensor& tensor, bool writable);

class FencedGemm : public GemmCase {
 public:
  explicit FencedGemm(const GemmSpec& spec, Device device = kRocm);
};

/// Every tile, as a config that sets nothing else.
std::vector<Config> tiles();
std::string tile_name(const testing::TestParamInfo<Config>& info);

class Gfx950 : public testing::Test {
 protected:
  void SetUp() override { GuardedMemory::without_gpu_bands = true; }
  void TearDown() override { machine() = {}; }
};

class EveryTile : public Gfx950, public testing::WithParamInterface<Config> {};

}  // namespace nybl::test
