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
using testing::Field;
using testing::HasSubstr;

MXFP4 shape_only(int64_t rows, int64_t k) {
  return {{nullptr, DType::u8, kRocm, {rows, k / 2}},
          {nullptr, DType::u8, kRocm, {rows, (k + 31) / 32}}};
}

GemmArgs shape_only(int64_t m, int64_t n, int64_t k, DType x = DType::mxfp4) {
  GemmArgs args{shape_only(m, k), shape_only(n, k), {nullptr, DType::f32, kRocm, {m, n}}};
  if (x != DType::mxfp4) args.x = Tensor(nullptr, x, kRocm, {m, k});
  return args;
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

TEST_F(Gfx950, Fp8Nvfp4AndInt4AreRefusedByName) {
  for (const DType format : {DType::fp8, DType::nvfp4, DType::int4}) {
    const TestMatrix w(kRocm, {format}, {32, 64});
    const TestTensor x(kRocm, DType::bf16, {32, 64});
    const TestTensor out(kRocm, DType::f32, {32, 32});
    const GemmArgs args{Tensor(x.view()), w.view(), out.view()};
    const auto is_refused = [&](const std::string& argument, const std::function<void()>& call) {
      return fails_with(
          call, {argument + ": expected MXFP4", "gfx950", std::string("got ") + name(format)});
    };
    EXPECT_TRUE(is_refused("gemm: w", [&] { gemm(args, {}); }));
    EXPECT_TRUE(is_refused("gemm: w", [&] { explain(args); }));
    EXPECT_TRUE(is_refused("pack: w", [&] { packed_size(w.view()); }));
    EXPECT_TRUE(is_refused("quantize: out", [&] { quantize(x.view(), w.plain_parts().scaled()); }));
    EXPECT_TRUE(
        is_refused("dequantize: q", [&] { dequantize(support::as_scaled(w.view()), x.view()); }));
    if (format == DType::fp8) {
      EXPECT_TRUE(is_refused("gemm: x", [&] { gemm({w.view(), w.view(), out.view()}, {}); }));
    }
  }
  EXPECT_THAT(machine().launches, testing::IsEmpty());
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
  EXPECT_EQ(machine().launches.size(), 3);  // The relayout, the product, the sum.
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

TEST_F(Gfx950, ExplainSaysWhatIsLaunched) {
  for (const auto& [spec, config, tier, reduction] :
       {std::tuple{exact(70, 24, 544), Config{64, 64, 256, 2}, "fp4", "workspace"},
        {exact(3, 40, 544), Config{16, 16, 256, 8}, "fp4", "lds"},
        {exact(DType::f16, 40, 24, 64), Config{32, 128, 128, 1}, "bf16", ""}}) {
    FencedGemm test(spec);
    test.upload();
    machine().launches.clear();
    const std::vector<Step> steps = explain(test.args(), {.config = config});
    EXPECT_THAT(machine().launches, testing::IsEmpty());
    ASSERT_TRUE(test.passes({.config = config}));
    ASSERT_EQ(steps.size(), machine().launches.size());
    for (std::size_t i = 0; i < steps.size(); ++i) {
      EXPECT_THAT(machine().launches[i].kernel, testing::StartsWith("nybl_" + steps[i].kernel));
      EXPECT_EQ(steps[i].blocks, machine().launches[i].workgroups);
    }
    EXPECT_THAT(steps, testing::Contains(testing::AllOf(
                           Field(&Step::kernel, "gemm"), Field(&Step::tier, tier),
                           Field(&Step::reduction, reduction), Field(&Step::config, config))));
  }
}

TEST_F(Gfx950, FewRowsTakeAtMostTwoLaunches) {
  machine().architectures = {};  // `explain` needs no device.
  for (const DType x : {DType::mxfp4, DType::bf16, DType::f16}) {
    for (const int64_t m : {1, 16, 17, 32}) {
      for (const int64_t n : {16, 1280, 5760, 8192, 201088}) {
        for (const int64_t k : {2880, 8192, 53248}) {
          EXPECT_LE(explain(shape_only(m, n, k, x)).size(), n > 8192 ? 2 : 1)
              << m << ' ' << n << ' ' << k;
          EXPECT_EQ(explain(shape_only(m, n, k + 2, x)).size(), 2);  // Both need a relayout.
        }
      }
    }
  }
}

TEST_F(Gfx950, OneRowHasWorkForMostComputeUnits) {
  for (const DType x : {DType::mxfp4, DType::bf16, DType::f16}) {
    const Step product = explain(shape_only(1, 5760, 2880, x)).at(0);
    EXPECT_GE(product.blocks, 224);
    EXPECT_EQ(product.blocks * product.config.tile_n.value(), 5760);  // None is idle.
  }
}

TEST_F(Gfx950, NoGridHasMoreThreadsThanHipCounts) {
  constexpr int64_t kRows = 1 << 18;
  int64_t tiles = 0;
  for (const Step& step : explain(shape_only(kRows, kRows, 256), {.config = {16, 16}})) {
    EXPECT_LT(step.blocks * 512, int64_t{1} << 32);
    tiles += step.blocks;
  }
  EXPECT_EQ(tiles, kRows / 16 * kRows / 16);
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
  for (const DType x : {DType::mxfp4, DType::bf16, DType::f16}) {
    for (const Config& config : configs(shape_only(64, 64, 1024, x))) {
      const bool is_new = offered.empty() || offered.back().tile_m != config.tile_m ||
                          offered.back().tile_n != config.tile_n;
      if (is_new) offered.push_back(config);
    }
  }
  std::vector<Config> tested;
  for (const GemmKernel& kernel : kernels()) tested.push_back(kernel.options().config);
  EXPECT_EQ(offered, tested);
  const Options square{.config = {32, 32}};
  EXPECT_TRUE(
      fails_with([&] { workspace_size(shape_only(64, 64, 1024), square); }, {"config", "It has"}));
}

TEST_F(Gfx950, WorkspaceStaysWithinItsPromise) {
  constexpr int64_t kMost = (int64_t{1} << 31) - 2;
  for (const int64_t m : {int64_t{1}, int64_t{64}, int64_t{8192}, kMost}) {
    for (const int64_t n : {int64_t{1}, int64_t{8192}, int64_t{1} << 17, int64_t{1} << 25}) {
      for (const int64_t k : {int64_t{2}, int64_t{128}, int64_t{258}, int64_t{8192}, kMost}) {
        if (m * n > int64_t{1} << 48 || std::max(m, n) * k >= int64_t{1} << 47)
          continue;  // Past the limits.
        for (const GemmArgs& args : {shape_only(m, n, k), shape_only(m, n, k, DType::f16)}) {
          for (const Config& config : configs(args)) {
            EXPECT_LE(workspace_size(args, {.config = config}), 2 * (m + n) * k + (64 << 20));
          }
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
  EXPECT_TRUE(fails_with([&] { gemm({x, x, out}, {}); }, {"gemm: w: expected MXFP4", "got bf16"}));
  EXPECT_TRUE(fails_with([&] { gemm({q, q, out}, {}); }, {"workspace"}));
  EXPECT_TRUE(fails_with([&] { packed_size(x); }, {"pack: w: expected MXFP4"}));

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
