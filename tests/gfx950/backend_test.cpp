// Devices, streams, workspaces, packing and errors.

#include <deque>
#include <thread>

#include "gfx950/hip.h"
#include "harness.h"

namespace nybl::test {
namespace {

using std::int64_t;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

MXFP4 shape_only(int64_t rows, int64_t k) {
  return {{nullptr, DType::u8, kRocm, {rows, k / 2}},
          {nullptr, DType::u8, kRocm, {rows, (k + 31) / 32}}};
}

GemmArgs shape_only(int64_t m, int64_t n, int64_t k) {
  return {shape_only(m, k), shape_only(n, k), {nullptr, DType::f32, kRocm, {m, n}}};
}

TEST_F(Gfx950, InfoListsOnlyUsableDevicesAndClaimsNoHardware) {
  machine().architectures = {"gfx942", "gfx950"};
  const BackendInfo info = backends().back();
  EXPECT_EQ(info.name, "gfx950");
  EXPECT_TRUE(info.built);
  EXPECT_THAT(info.devices, ElementsAre(Device{DeviceType::rocm, 1}));
  EXPECT_THAT(info.description, HasSubstr("emulator-verified, never run on AMD hardware"));
}

TEST_F(Gfx950, OtherDevicesAreRefused) {
  FencedGemm test(ones(1, 1, 32));
  const Scratch scratch(kRocm, test.workspace_size({}));
  const auto call = [&] { test.launch(scratch.context(), {}); };
  machine().architectures = {"gfx942"};
  EXPECT_TRUE(fails_with(call, {"not a gfx950"}));
  machine().architectures = {};
  EXPECT_TRUE(fails_with(call, {"HIP found 0 AMD GPUs"}));
  EXPECT_THAT(backends().back().description, HasSubstr("no AMD GPU"));
}

TEST_F(Gfx950, RunsOnTheCallersDeviceAndStreamWithoutWaitingOrAllocating) {
  machine().architectures = {"gfx950", "gfx950"};
  const Device second{DeviceType::rocm, 1};
  const Options options{.config = {.split_k = 2}};
  FencedGemm test(exact(3, 5, 514), second);
  test.upload();
  const Scratch scratch(second, test.workspace_size(options));
  const hip::Runtime& hip = hip::Runtime::get();
  hip.hipSetDevice(0);
  machine().synchronizations = machine().allocations = 0;

  test.launch({this, scratch.memory.buffer()}, options);
  EXPECT_EQ(machine().synchronizations, 0);
  EXPECT_EQ(machine().allocations, 0);
  EXPECT_EQ(machine().launches.size(), 6);  // Codes and scales of both, the product, the sum.
  for (const hip_double::Launch& launch : machine().launches) {
    EXPECT_EQ(launch.device, 1);
    EXPECT_EQ(launch.stream, this);
  }
  int current = -1;
  hip.hipGetDevice(&current);
  EXPECT_EQ(current, 0);
  EXPECT_TRUE(test.is_right());
}

TEST_F(Gfx950, PreshuffledOperandsTakeOneLaunch) {
  GemmSpec spec = exact(32, 32, 256, Storage::preshuffled);
  spec.x.storage = Storage::preshuffled;
  EXPECT_TRUE(FencedGemm(spec).passes());
  EXPECT_EQ(machine().launches.size(), 1);
}

TEST_F(Gfx950, ThreadsMayCallAtOnce) {
  std::deque<FencedGemm> tests;
  std::deque<Scratch> scratches;
  for (int k = 32; k <= 128; k += 32) {
    tests.emplace_back(exact(2, 2, k)).upload();
    scratches.emplace_back(kRocm, tests.back().workspace_size({}));
  }
  std::deque<std::jthread> threads;
  for (std::size_t i = 0; i < tests.size(); ++i) {
    threads.emplace_back([&, i] { tests[i].launch(scratches[i].context(), {}); });
  }
  threads.clear();
  for (FencedGemm& test : tests) EXPECT_TRUE(test.is_right());
}

TEST_F(Gfx950, UnpackReturnsThePackedBytes) {
  Random random(950);
  // The longest has more patches than the copy has workgroups.
  for (const auto& [storage, k] :
       {std::pair{Storage::packed, 17002}, {Storage::preshuffled_then_packed, 320}}) {
    TestMatrix w(kRocm,
                 {.dtype = DType::mxfp4, .storage = storage, .low_scale = 0, .high_scale = 255},
                 {48, k});
    w.fill(Data::normal, random);
    w.upload();
    const TestTensor codes(kRocm, DType::u8, {48, k / 2}, {.padding = 3});
    const TestTensor scales(kRocm, DType::u8, {48, (k + 31) / 32}, {.transposed = true});
    fence(codes.view(), true);
    unpack(std::get<Packed>(w.view()), MutableMXFP4{codes.view(), scales.view()});
    codes.download();
    scales.download();
    EXPECT_EQ(codes.bytes(), w.values().bytes());
    EXPECT_EQ(scales.bytes(), w.scales().bytes());
  }
}

TEST_F(Gfx950, OffersExactlyTheTestedTiles) {
  std::vector<Config> offered;
  for (const Config& config : configs(shape_only(64, 64, 1024))) {
    if (config.split_k == 1) offered.push_back({config.tile_m, config.tile_n});
  }
  EXPECT_EQ(offered, tiles());
  const Options square{.config = {32, 32}};
  EXPECT_TRUE(
      fails_with([&] { workspace_size(shape_only(64, 64, 1024), square); }, {"config", "It has"}));
}

TEST_F(Gfx950, WorkspaceStaysWithinItsPromise) {
  constexpr int64_t kMost = (int64_t{1} << 31) - 2;
  for (const int64_t m : {int64_t{1}, int64_t{64}, int64_t{8192}, kMost}) {
    for (const int64_t n : {int64_t{1}, int64_t{8192}, int64_t{1} << 17}) {
      for (const int64_t k : {int64_t{2}, int64_t{258}, int64_t{8192}, kMost}) {
        if (std::max(m, n) * k >= int64_t{1} << 47) continue;  // Past the limits.
        const GemmArgs args = shape_only(m, n, k);
        for (const Config& config : configs(args)) {
          EXPECT_LE(workspace_size(args, {.config = config}), 2 * (m + n) * k + (64 << 20));
        }
      }
    }
  }
  GemmArgs decode = shape_only(1, 8192, 8192);
  decode.w = Packed{nullptr, DType::mxfp4, kRocm, 2, {8192, 8192}};
  EXPECT_LT(workspace_size(decode), 1 << 20);
}

TEST_F(Gfx950, WhatItLacksIsAnErrorThatLeavesTheOutputAlone) {
  const FencedGemm test(ones(4, 4, 32));
  const MXFP4 q = std::get<MXFP4>(test.x.view());
  const TestTensor floats(kRocm, DType::bf16, {4, 32});
  const Tensor x = floats.view();
  const MutableTensor out = test.out.view();
  EXPECT_TRUE(fails_with([&] { gemm({x, q, out}, {}); }, {"gemm: x: expected MXFP4", "got bf16"}));
  EXPECT_TRUE(fails_with([&] { gemm({q, q, out}, {}); }, {"workspace"}));
  EXPECT_TRUE(fails_with([&] { packed_size(x); }, {"pack: w: expected MXFP4"}));
  EXPECT_TRUE(fails_with([&] { dequantize(q, floats.view()); }, {"gfx950", "no dequantize"}));

  const MXFP4 experts{{nullptr, DType::u8, kRocm, {2, 4, 16}},
                      {nullptr, DType::u8, kRocm, {2, 4, 1}}};
  const GroupedGemmArgs grouped{q, experts, {nullptr, DType::i32, kRocm, {2}}, out};
  EXPECT_TRUE(fails_with([&] { workspace_size(grouped); }, {"gfx950", "no grouped_gemm"}));
  EXPECT_TRUE(fails_with([&] { packed_size(experts); }, {"expected one matrix"}));

  EXPECT_THAT(test.result(), Each(kPoison));
  EXPECT_THAT(machine().launches, testing::IsEmpty());
}

}  // namespace
}  // namespace nybl::test
