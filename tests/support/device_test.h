// Tests that run once for each device, as `Suite.Name/cpu` and `Suite.Name/cuda`, and those that
// also run once for each format, as `Fp8/Suite.Name/cpu`.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <limits>
#include <string>
#include <utility>
#include <vector>

#include "nybl/nybl.h"
#include "support/random.h"
#include "tests/support/pairings.h"

namespace nybl {

inline void PrintTo(const Device& device, std::ostream* out) {
  *out << (device.type == DeviceType::cpu ? "cpu" : "cuda");
}

}  // namespace nybl

namespace nybl::test {

inline bool cpu_has_amx() { return backends().front().description.starts_with("amx"); }
/// AMX takes integers only for MXFP4 x, from K = 512.
inline const char* cpu_integer_tier() { return cpu_has_amx() ? "bf16" : "int8"; }

inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct Target {
  Device device;
  DType format = DType::mxfp4;
};

inline void PrintTo(const Target& target, std::ostream* out) { PrintTo(target.device, out); }

class DeviceTest : public testing::TestWithParam<Target> {
 protected:
  void SetUp() override;

  static Device device() { return GetParam().device; }
  /// The quantised type of weights that is being tested.
  static DType format() { return GetParam().format; }
  static bool on_gpu() { return device().type != DeviceType::cpu; }

  /// For sizes that only mean something to a GPU. NYBL_TEST_LARGE=1 gives them to the CPU too.
  static bool is_large();
  static std::int64_t sized(std::int64_t for_cpu, std::int64_t for_gpu);

  /// The activation types of this device.
  static std::vector<DType> float_types();
  /// Every (activations, weights) pair of this device.
  static std::vector<std::pair<DType, DType>> operand_types();

  /// Each scaling of `format()` with BF16 and FP16 activations. FP8 ones are for products only.
  static std::vector<Pairing> every_pairing(bool with_fp8_x);
  /// For seeded trials, which are the same on every device, but for some FP32 ones on the CPU.
  static Pairing random_pairing(support::Random& random, bool with_fp8_x);

  /// For `Case::launches`: the product of two MXFP4 operands as integers, and the one in 8 bits
  /// that only "fast" allows.
  static Step integer_tier() { return {.tier = on_gpu() ? "int8" : cpu_integer_tier()}; }
  static Step fast_tier() { return {.tier = on_gpu() ? "fp8" : cpu_integer_tier()}; }
};

/// Loops stop here, since later failures would only repeat the first few.
bool failed_enough();

/// Whether `call` throws an `Error` whose message holds all of `words`.
testing::AssertionResult fails_with(const std::function<void()>& call,
                                    const std::vector<std::string>& words);

}  // namespace nybl::test

#define NYBL_INSTANTIATE_WITH(Prefix, Suite, format)                                      \
  INSTANTIATE_TEST_SUITE_P(                                                               \
      Prefix, Suite,                                                                      \
      testing::Values(nybl::test::Target{{}, nybl::DType::format},                        \
                      nybl::test::Target{{nybl::DeviceType::cuda}, nybl::DType::format}), \
      testing::PrintToStringParamName())

#define NYBL_INSTANTIATE_ON_EVERY_DEVICE(Suite) NYBL_INSTANTIATE_WITH(, Suite, mxfp4)

#define NYBL_INSTANTIATE_WITH_EVERY_SCALED_FORMAT(Suite) \
  NYBL_INSTANTIATE_WITH(Fp8, Suite, fp8);                \
  NYBL_INSTANTIATE_WITH(Nvfp4, Suite, nvfp4);            \
  NYBL_INSTANTIATE_WITH(Int4, Suite, int4)

// NOLINTBEGIN(bugprone-macro-parentheses): the argument names a class.
#define NYBL_ON_EVERY_DEVICE(Suite)               \
  class Suite : public nybl::test::DeviceTest {}; \
  NYBL_INSTANTIATE_ON_EVERY_DEVICE(Suite)

#define NYBL_WITH_EVERY_SCALED_FORMAT(Suite)      \
  class Suite : public nybl::test::DeviceTest {}; \
  NYBL_INSTANTIATE_WITH_EVERY_SCALED_FORMAT(Suite)
// NOLINTEND(bugprone-macro-parentheses)
