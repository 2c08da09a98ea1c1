#include <array>

#include "tests/support/device_test.h"

namespace nybl::test {
namespace {

using enum DType;

TEST(Devices, OneThatIsMissingIsAnErrorAndNeverACopy) {
  std::array<float, 2> data{};
  for (const DeviceType type : {DeviceType::cuda, DeviceType::rocm, static_cast<DeviceType>(7)}) {
    const Device device{type, 99};
    const Tensor byte(&data[0], u8, device, {1, 1});
    const MXFP4 in{byte, byte};  // Which every back end multiplies.
    const GemmArgs args{in, in, {&data[1], f32, device, {1, 1}}};
    EXPECT_TRUE(fails_with([&] { gemm(args, {}); }, {"gemm: x.codes: ", "device", ":99"}));
  }
}

/// Queries touch no device, so this needs none. The shape is large enough for Hopper's 8-bit tiles.
TEST(Devices, EveryListedConfigIsAcceptedWithEveryOption) {
  for (const BackendInfo& backend : backends()) {
    if (!backend.built) continue;
    const Device device{backend.device_type};
    const MXFP4 in{{nullptr, u8, device, {512, 256}}, {nullptr, u8, device, {512, 16}}};
    const GemmArgs args{in, in, {nullptr, bf16, device, {512, 512}}};
    for (const Config& config : configs(args)) {
      for (const Precision precision : {Precision::full, Precision::fast}) {
        for (const bool batch_invariant : {false, true}) {
          ASSERT_NO_THROW(workspace_size(args, {precision, batch_invariant, config}))
              << backend.name << " " << to_string(config);
        }
      }
    }
  }
}

TEST(Devices, EveryBackEndIsListed) {
  std::vector<std::string> names;
  for (const BackendInfo& backend : backends()) {
    names.push_back(backend.name);
    EXPECT_FALSE(backend.description.empty());
    EXPECT_TRUE(backend.built || backend.devices.empty());
  }
  EXPECT_EQ(names, (std::vector<std::string>{"cpu", "hopper", "gfx950"}));
}

}  // namespace
}  // namespace nybl::test
