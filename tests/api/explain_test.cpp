// `explain` follows no pointer and needs no device, so these run for every back end that is built.
#include <algorithm>
#include <set>

#include "support/matrix.h"
#include "tests/support/device_test.h"
#include "tests/support/feed_forward_case.h"

namespace nybl::test {
namespace {

using enum DType;
using Names = std::vector<std::string>;
using Steps = std::vector<Step>;

constexpr Device kCpu{};
constexpr Device kCuda{DeviceType::cuda};

/// Those of the back ends that this build has.
std::vector<Device> built(std::vector<Device> devices = {kCpu, kCuda}) {
  for (const BackendInfo& backend : backends()) {
    if (!backend.built) std::erase(devices, Device{backend.device_type});
  }
  return devices;
}

Operand plain(Device device, DType dtype, std::int64_t rows, std::int64_t cols) {
  if (dtype != mxfp4) return Tensor(nullptr, dtype, device, {rows, cols});
  return MXFP4{{nullptr, u8, device, {rows, cols / 2}}, {nullptr, u8, device, {rows, cols / 32}}};
}

GemmArgs product(Device device, DType x, DType w, const Dims& sizes) {
  const auto [m, n, k] = sizes;
  return {plain(device, x, m, k),
          Packed{nullptr, w, device, 2, {n, k}},
          {nullptr, bf16, device, {m, n}}};
}

MoeArgs layer(Device device, std::int64_t tokens) {
  const Packed w{nullptr, mxfp4, device, 3, {32, 2880, 2880}};
  const MutableTensor x(nullptr, bf16, device, {tokens, 2880});
  return {
      x, {w, w, w}, {nullptr, i32, device, {tokens, 4}}, {nullptr, f32, device, {tokens, 4}}, x};
}

Names kernels(const Steps& steps) {
  Names names;
  for (const Step& step : steps) names.push_back(step.kernel);
  return names;
}

Steps products(Steps steps) {
  std::erase_if(steps, [](const Step& step) { return step.kernel != "gemm"; });
  return steps;
}

Names tiers(const Steps& steps) {
  Names names;
  for (const Step& step : products(steps)) names.push_back(step.tier);
  return names;
}

TEST(Explain, NamesTheConfigThatWasAskedFor) {
  for (const Device device : built({kCpu, kCuda, {DeviceType::rocm}})) {
    const GemmArgs args = product(device, mxfp4, mxfp4, {512, 1024, 8192});
    for (const Config& config : configs(args)) {
      const Steps steps = products(explain(args, {.config = config}));
      ASSERT_EQ(steps.size(), 1) << list_of(steps);
      ASSERT_TRUE(agrees(steps[0], {.config = config})) << to_string(config) << list_of(steps);
      ASSERT_EQ(steps[0].reduction.empty(), steps[0].config.split_k == 1) << list_of(steps);
      ASSERT_GT(steps[0].blocks, 0);
    }
  }
}

TEST(Explain, NamesEveryPartOfTheLibrarysOwnChoice) {
  for (const Device device : built()) {
    const Steps steps = explain(product(device, bf16, bf16, {300, 1024, 4096}));
    ASSERT_EQ(kernels(steps), Names{"gemm"});
    const Config& config = steps[0].config;
    EXPECT_TRUE(config.tile_m && config.tile_n && config.tile_k && config.split_k)
        << list_of(steps);
    EXPECT_FALSE(steps[0].is_conditional);
  }
}

TEST(Explain, HasNoStepsForAnEmptyOutput) {
  for (const Device device : built()) {
    EXPECT_EQ(explain(product(device, bf16, bf16, {0, 64, 64})), Steps{});
    EXPECT_EQ(explain(layer(device, 0)), Steps{});
  }
  EXPECT_EQ(explain(GemmListArgs{}), Steps{});
}

TEST(Explain, RefusesWhatTheCallWouldRefuse) {
  GemmArgs args = product(kCpu, bf16, bf16, {8, 64, 64});
  EXPECT_TRUE(fails_with([&] { explain(args, {.config = {.tile_m = 7}}); }, {"gemm: config: "}));
  args.out.shape[1] = 63;
  EXPECT_TRUE(fails_with([&] { explain(args); }, {"gemm: out: expected shape"}));
}

TEST(Explain, GroupsAndListsAreOneProduct) {
  for (const Device device : built()) {
    const MutableTensor square(nullptr, bf16, device, {256, 256});
    const GroupedGemmArgs grouped{
        square, Tensor(nullptr, bf16, device, {8, 256, 256}), {nullptr, i32, device, {8}}, square};
    EXPECT_EQ(kernels(explain(grouped)), Names{"gemm"});
    const std::vector<ListProblem> list(3, {square, square, square});
    const Steps steps = explain(GemmListArgs{list});
    EXPECT_FALSE(products(steps).empty());
    if (device == kCuda) {
      EXPECT_EQ(tiers(steps), Names{"bf16"});
    }
  }
}

TEST(Explain, ALayersOptionsAddNoLaunch) {
  for (const Device device : built()) {
    for (const std::int64_t tokens : {1, 64, 8192}) {
      MoeArgs args = layer(device, tokens);
      const Steps usual = explain(args);
      const bool fuses = device == kCuda && tokens == 1;
      ASSERT_EQ(products(usual).size(), fuses ? 0 : 2) << list_of(usual);
      const bool counts_first = device == kCuda && tokens == 8192;
      EXPECT_EQ(usual.front().kernel == "count", counts_first) << list_of(usual);
      EXPECT_TRUE(usual.at(counts_first ? 1 : 0).kernel.starts_with(fuses ? "fused_layer" : "sort"))
          << list_of(usual);
      EXPECT_EQ(usual.back().kernel, "combine");
      args.expert_map = Tensor(nullptr, i32, device, {128});
      args.weigh_input = true;
      for (const Activation& activation : kEveryActivation) {
        args.ffn.activation = activation;
        EXPECT_EQ(kernels(explain(args)), kernels(usual));
      }
      args.ffn.gate.reset();
      EXPECT_EQ(products(explain(args)).size(), 2);
    }
  }
}

TEST(Explain, TheCpuTakesIntegersForMxfp4OrWhenFast) {
  const Dims sizes{16, 256, 256};
  EXPECT_EQ(tiers(explain(product(kCpu, f32, f32, sizes), kFast)), Names{"f32"});
  EXPECT_EQ(tiers(explain(product(kCpu, f32, mxfp4, sizes))),
            Names{cpu_has_amx() ? "bf16" : "f32"});
  EXPECT_EQ(tiers(explain(product(kCpu, f32, mxfp4, sizes), kFast)), Names{cpu_integer_tier()});
  EXPECT_EQ(tiers(explain(product(kCpu, mxfp4, mxfp4, sizes))).front(), cpu_integer_tier());
  EXPECT_EQ(tiers(explain(product(kCpu, mxfp4, mxfp4, {16, 256, 512}))), Names{"int8"});
}

/// It has no memory.
support::Matrix shaped(Device device, const Format& format, const Shape& shape) {
  constexpr auto kNone = support::Memory::none;
  Random unused(0);
  return support::Matrix::random(format, shape, unused, {}, support::Order::row_major, kNone)
      .copy_to(device, kNone);
}

void for_each_scaled_pairing(const std::function<void(Device, const Pairing&)>& visit) {
  for (const Device device : built()) {
    for (const DType format : {fp8, nvfp4, int4}) {
      for (const Pairing& types : gemm_pairings(format)) {
        SCOPED_TRACE(testing::PrintToString(device) + testing::PrintToString(stored(types.x)) +
                     testing::PrintToString(stored(types.w)));
        visit(device, types);
      }
    }
  }
}

TEST(Explain, ScaledWeightsTakeEveryConfigThatTheyList) {
  for_each_scaled_pairing([](Device device, const Pairing& types) {
    const GemmArgs args{shaped(device, types.x, {275, 2304}).operand(),
                        shaped(device, types.w, {296, 2304}).operand(),
                        {nullptr, f32, device, {275, 296}}};
    ASSERT_FALSE(configs(args).empty());
    for (const Config& config : configs(args)) {
      const Steps steps = products(explain(args, {.config = config}));
      ASSERT_EQ(steps.size(), 1) << list_of(steps);
      ASSERT_TRUE(agrees(steps[0], {.config = config})) << to_string(config) << list_of(steps);
    }
  });
}

TEST(Explain, HopperFusesScaledLayersOfFewTokensWhoseXItTakesAsItIs) {
  for_each_scaled_pairing([](Device device, const Pairing& types) {
    if (types.x.is_quantized()) return;
    const Operand w =
        shaped(device, types.w, {5, 384, 384}).packed(support::Memory::none).operand();
    for (const std::int64_t tokens : {1, 16, 512}) {
      const MutableTensor x(nullptr, types.x.dtype, device, {tokens, 384});
      const MoeArgs args{x,
                         {w, w, w},
                         {nullptr, i32, device, {tokens, 4}},
                         {nullptr, f32, device, {tokens, 4}},
                         x};
      const Steps steps = explain(args);
      const bool is_split = types.x.dtype == f16 && types.w.scaling.dtype != f16;
      EXPECT_EQ(steps.front().kernel == "fused_layer", device == kCuda && tokens < 512 && !is_split)
          << list_of(steps);
    }
  });
}

TEST(ScaledSizes, WorkspaceStaysWithinItsPromise) {
  constexpr std::size_t kAllowance = std::size_t{64} << 20;
  for_each_scaled_pairing([&](Device device, const Pairing& types) {
    for (const std::int64_t m : {1, 16, 8192}) {
      for (const auto& [n, k] :
           {std::pair<std::int64_t, std::int64_t>{106496, 16384}, {65536, 128}, {64, 65536}}) {
        SCOPED_TRACE(testing::Message() << m << " " << n << " " << k);
        const support::Matrix w = shaped(device, types.w, {n, k});
        GemmArgs args{shaped(device, types.x, {m, k}).operand(),
                      w.operand(),
                      {nullptr, bf16, device, {m, n}}};
        EXPECT_LE(workspace_size(args), 2 * (m * k + n * k + m * n) + kAllowance);
        if (m > 16) continue;
        args.w = w.packed(support::Memory::none).operand();
        EXPECT_LE(workspace_size(args), 2 * (m * k + m * n) + kAllowance);
      }
    }
  });
}

TEST(ScaledSizes, PackedScalesTakeAtMostABitForEachWeight) {
  for_each_scaled_pairing([](Device device, const Pairing& types) {
    const std::size_t bytes = packed_size(shaped(device, types.w, {4, 4096, 7168}).operand());
    EXPECT_LE(8.0 * bytes / (4 * 4096 * 7168), types.w.dtype == fp8 ? 9.01 : 5.01);
  });
}

class ExplainHopper : public testing::Test {
 protected:
  void SetUp() override {
    if (built({kCuda}).empty()) GTEST_SKIP() << "this build has no Hopper back end";
  }
};

TEST_F(ExplainHopper, FewTokensPrepareOnlyWhatTheyMust) {
  const Dims sizes{16, 4096, 4096};
  EXPECT_EQ(tiers(explain(product(kCuda, f16, f16, sizes))), Names{"f16"});
  for (const auto& [x, want] : {std::pair{bf16, Names{"gemm"}},
                                {f16, Names{"split_f16", "gemm"}},
                                {mxfp4, Names{"dequantize", "gemm"}}}) {
    const Steps steps = explain(product(kCuda, x, mxfp4, sizes), kFast);
    EXPECT_EQ(kernels(steps), want);
    EXPECT_EQ(tiers(steps), Names{"bf16"});
  }
  GemmArgs unpacked = product(kCuda, bf16, mxfp4, sizes);
  unpacked.w = plain(kCuda, mxfp4, 4096, 4096);
  EXPECT_EQ(kernels(explain(unpacked)), (Names{"interleave", "gemm"}));
  EXPECT_EQ(kernels(explain(unpacked, {.batch_invariant = true})), (Names{"pack", "gemm"}));
}

TEST_F(ExplainHopper, LargeProductsLaunchEveryTierThatThePrecisionAllows) {
  const Options invariant{.precision = Precision::fast, .batch_invariant = true};
  for (const auto& [x, options, want] :
       {std::tuple{mxfp4, Options{}, Names{"int8", "int8", "bf16", "bf16"}},
        {f16, Options{}, Names{"f16", "bf16", "bf16"}},
        {mxfp4, kFast, Names{"int8", "fp8", "bf16"}},
        {mxfp4, invariant, Names{"bf16"}},
        {bf16, Options{}, Names{"bf16"}},
        {bf16, kFast, Names{"fp8", "bf16"}},
        {bf16, invariant, Names{"bf16"}}}) {
    const Steps steps = explain(product(kCuda, x, mxfp4, {8192, 8192, 8192}), options);
    EXPECT_EQ(tiers(steps), want);
    for (const Step& step : products(steps)) EXPECT_EQ(step.is_conditional, want.size() > 1);
  }
}

TEST_F(ExplainHopper, EachProductOfALayerIsRoundedForOnlyWithEnoughRows) {
  for (const auto& [h, rows, passes] : {Dims{2880, 95, 0},
                                        {2880, 96, 1},
                                        {2880, 159, 1},
                                        {2880, 160, 2},
                                        {736, 127, 0},
                                        {736, 128, 1},
                                        {736, 223, 1},
                                        {736, 224, 2}}) {
    MoeArgs args = layer(kCuda, rows * 32 / 4);
    const Packed up{nullptr, mxfp4, kCuda, 3, {32, h, 2880}};
    args.ffn = {up, up, Packed{nullptr, mxfp4, kCuda, 3, {32, 2880, h}}};
    EXPECT_EQ(std::ranges::count(kernels(explain(args, kFast)), "round"), passes)
        << h << " wide, " << rows << " rows";
  }
}

TEST_F(ExplainHopper, ConfigsReachEveryReduction) {
  std::set<std::string> reductions;
  for (const std::int64_t m : {7, 59, 531}) {  // The last has too many tiles for clusters.
    const GemmArgs args = product(kCuda, bf16, bf16, {m, 168, 4128});
    for (const Config& config : configs(args)) {
      reductions.insert(explain(args, {.config = config}).back().reduction);
    }
  }
  EXPECT_EQ(reductions, (std::set<std::string>{"", "cluster", "flagged", "tagged"}));
}

}  // namespace
}  // namespace nybl::test
