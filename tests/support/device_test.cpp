#include "tests/support/device_test.h"

#include <malloc.h>

#include <cstdlib>

#include "tests/support/test_tensor.h"

namespace nybl::test {

void DeviceTest::SetUp() {
  // Large host buffers come and go all the time, and fresh pages cost more than filling them.
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, 1 << 30);
  static const std::vector<BackendInfo> all = backends();
  for (const BackendInfo& backend : all) {
    if (backend.device_type == device().type && backend.devices.empty()) {
      GTEST_SKIP() << backend.description;
    }
  }
}

bool DeviceTest::is_large() { return on_gpu() || std::getenv("NYBL_TEST_LARGE") != nullptr; }

std::int64_t DeviceTest::sized(std::int64_t for_cpu, std::int64_t for_gpu) {
  return is_large() ? for_gpu : for_cpu;
}

std::vector<DType> DeviceTest::float_types() {
  if (on_gpu()) return {DType::bf16, DType::f16};
  return {DType::bf16, DType::f16, DType::f32};
}

std::vector<std::pair<DType, DType>> DeviceTest::operand_types() {
  std::vector<std::pair<DType, DType>> pairs;
  for (const DType x : float_types()) {
    pairs.emplace_back(x, x);
    pairs.emplace_back(x, DType::mxfp4);
  }
  pairs.emplace_back(DType::mxfp4, DType::mxfp4);
  return pairs;
}

std::vector<Pairing> DeviceTest::every_pairing(bool with_fp8_x) {
  std::vector<Pairing> all;
  for (const Format& w : scalings_of(format())) {
    for (const DType x : {DType::bf16, DType::f16}) all.push_back({x, w});
    if (with_fp8_x && format() == DType::fp8) all.push_back({kFp8Activations, w});
  }
  return all;
}

Pairing DeviceTest::random_pairing(Random& random, bool with_fp8_x) {
  using enum DType;
  const Format w = pick(random, scalings_of(format()));
  if (with_fp8_x && format() == fp8 && random.integer(0, 3) == 0) {
    const auto block =
        pick<Block>(random, {{1, 128}, {1, 32}, {1, kWhole}, {kWhole, kWhole}, {3, 64}});
    return {{fp8, {block, pick<DType>(random, {f32, u8})}}, w};
  }
  return {pick<DType>(random, {bf16, f16, bf16, f16, is_large() ? bf16 : f32}), w};
}

bool failed_enough() {
  return testing::UnitTest::GetInstance()->current_test_info()->result()->total_part_count() >= 6;
}

testing::AssertionResult fails_with(const std::function<void()>& call,
                                    const std::vector<std::string>& words) {
  try {
    call();
  } catch (const Error& error) {
    const std::string message = error.what();
    for (const std::string& word : words) {
      if (message.find(word) == std::string::npos) {
        return testing::AssertionFailure() << '"' << word << "\" is not in: " << message;
      }
    }
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace nybl::test
