// The host's side of whole calls, against cuda_double.h. No kernel runs, so no memory is needed.
#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <iostream>
#include <random>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include "cuda_double.h"
#include "nybl/nybl.h"

namespace nybl {
namespace {

using cuda_double::Launch;
using cuda_double::machine;
using testing::HasSubstr;
using testing::ThrowsMessage;

enum class Layout : std::uint8_t { dense, transposed, unaligned, packed };

struct Shape {
  DType x = DType::bf16;
  DType w = DType::bf16;
  Layout x_layout = Layout::dense;
  Layout w_layout = Layout::dense;
  std::int64_t m = 0, n = 0, k = 0;
  std::int64_t experts = 0;  ///< 0 for `gemm` and `swiglu`.
  bool is_layer = false;
};

/// Hands out addresses that are never read, far enough apart not to overlap.
class Addresses {
 public:
  explicit Addresses(int device) : device_{DeviceType::cuda, device} {}

  void* next(int offset = 0) {
    last_ += std::uintptr_t{1} << 38;
    return reinterpret_cast<void*>(last_ + offset);  // NOLINT(performance-no-int-to-ptr)
  }

  MutableTensor vector(DType dtype, std::int64_t size) { return {next(), dtype, device_, {size}}; }

  MutableTensor matrix(DType dtype, std::int64_t rows, std::int64_t cols,
                       Layout layout = Layout::dense, std::int64_t experts = 0) {
    void* const data = next(layout == Layout::unaligned ? 2 : 0);
    const std::int64_t row = layout == Layout::transposed ? 1 : cols;
    const std::int64_t col = layout == Layout::transposed ? rows : 1;
    if (experts == 0) return {data, dtype, device_, {rows, cols}, {row, col}};
    return {data, dtype, device_, {experts, rows, cols}, {rows * cols, row, col}};
  }

  Operand operand(DType dtype, std::int64_t rows, std::int64_t cols, Layout layout,
                  std::int64_t experts = 0) {
    const Scaling scaling = dtype == DType::fp8     ? Scaling{{128, 128}, DType::f32}
                            : dtype == DType::nvfp4 ? Scaling{{1, 16}}
                            : dtype == DType::int4
                                ? Scaling{{1, static_cast<int>(cols)}, DType::f16}
                                : Scaling{};
    if (layout == Layout::packed) {
      return experts == 0 ? Packed{next(), dtype, device_, 2, {rows, cols}, scaling}
                          : Packed{next(), dtype, device_, 3, {experts, rows, cols}, scaling};
    }
    const auto part = [&](DType type, int down, std::int64_t across) {
      const Layout own = type == DType::f32 ? Layout::dense : layout;
      return matrix(type, (rows + down - 1) / down, (cols + across - 1) / across, own, experts);
    };
    const Tensor codes = part(DType::u8, 1, 2);
    if (dtype == DType::mxfp4) return MXFP4{codes, part(DType::u8, 1, 32)};
    if (dtype == DType::fp8) return FP8{part(DType::u8, 1, 1), part(DType::f32, 128, 128)};
    if (dtype == DType::int4) return INT4{codes, part(DType::f16, 1, cols)};
    if (dtype != DType::nvfp4) return Tensor(part(dtype, 1, 1));
    return NVFP4{codes, part(DType::u8, 1, 16),
                 experts == 0 ? MutableTensor(next(), DType::f32, device_, {})
                              : vector(DType::f32, experts)};
  }

 private:
  Device device_;
  std::uintptr_t last_ = 0;
};

struct Call {
  std::vector<Config> configs;
  std::function<std::vector<Launch>(const Options&, Stream)> launches;
  std::function<std::vector<Step>(const Options&, Stream)> steps;
};

template <class Args>
Call bind(void (*operation)(const Args&, const Context&, const Options&), const Args& args,
          void* workspace) {
  return {configs(args),
          [=](const Options& options, Stream stream) {
            machine().launches.clear();
            operation(args, {stream, {workspace, workspace_size(args, options)}}, options);
            return machine().launches;
          },
          [=](const Options& options, Stream stream) { return explain(args, options, stream); }};
}

Call call_of(const Shape& s, int device = 0) {
  Addresses at(device);
  const Operand x = at.operand(s.x, s.m, s.k, s.x_layout);
  const Operand w = at.operand(s.w, s.n, s.k, s.w_layout, s.experts);
  if (!s.is_layer) {
    const MutableTensor out = at.matrix(DType::bf16, s.m, s.n);
    return s.experts == 0
               ? bind(gemm, {x, w, out}, at.next())
               : bind(grouped_gemm, {x, w, at.vector(DType::i32, s.experts), out}, at.next());
  }
  const FeedForward ffn{w, at.operand(s.w, s.n, s.k, s.w_layout, s.experts),
                        at.operand(s.w, s.k, s.n, s.w_layout, s.experts)};
  const MutableTensor out = at.matrix(s.x, s.m, s.k);
  if (s.experts == 0) return bind(swiglu, {std::get<Tensor>(x), ffn, out}, at.next());
  const Tensor ids = at.matrix(DType::i32, s.m, 1), weights = at.matrix(DType::f32, s.m, 1);
  return bind(moe, {std::get<Tensor>(x), ffn, ids, weights, out}, at.next());
}

Shape random_shape(std::mt19937& random) {
  const auto one_of = [&](auto... choices) {
    return std::array{choices...}[random() % sizeof...(choices)];
  };
  const auto size = [&](int step) {
    const auto most = 1U << (1 + random() % 14);
    return static_cast<std::int64_t>((random() % most / step + 1) * step);
  };
  Shape s{.m = size(1), .n = size(one_of(2, 64)), .k = size(one_of(2, 64))};
  s.experts = one_of(0, 0, 1, 3, 32);
  s.is_layer = one_of(false, true);
  s.w = one_of(DType::bf16, DType::f16, DType::mxfp4, DType::mxfp4, DType::fp8, DType::nvfp4,
               DType::int4);
  const bool may_be_x = !s.is_layer && (s.w == DType::mxfp4 || s.w == DType::fp8);
  s.x = s.w < DType::mxfp4 ? s.w : one_of(DType::bf16, DType::f16, may_be_x ? s.w : DType::bf16);
  s.x_layout = one_of(Layout::dense, Layout::dense, Layout::transposed, Layout::unaligned);
  s.w_layout = one_of(Layout::dense, Layout::packed, Layout::transposed, Layout::unaligned);
  return s;
}

/// These reach the 8-bit tiers, which few random shapes do.
std::vector<Shape> shapes_with_tiers() {
  std::vector<Shape> shapes;
  for (const std::int64_t experts : {0, 2}) {
    Shape s{.w = DType::mxfp4, .m = 2048, .n = 4096, .k = 4096, .experts = experts};
    shapes.push_back(s);
    shapes.emplace_back(s).x = DType::mxfp4;
    shapes.emplace_back(s).is_layer = true;
  }
  return shapes;
}

TEST(Launch, EveryListedConfigIsValidWithEveryOption) {
  std::mt19937 random(1);
  std::vector<Shape> shapes = shapes_with_tiers();
  while (shapes.size() < 150) shapes.push_back(random_shape(random));
  for (std::size_t index = 0; index < shapes.size(); ++index) {
    Call call = call_of(shapes[index]);
    call.configs.emplace_back();
    for (const Config& config : call.configs) {
      for (const Precision precision : {Precision::full, Precision::fast}) {
        for (const bool batch_invariant : {false, true}) {
          std::vector<Launch> launches;
          ASSERT_NO_THROW(launches = call.launches({precision, batch_invariant, config}, nullptr))
              << "shape " << index << ", " << to_string(config);
          ASSERT_FALSE(launches.empty());
        }
      }
    }
  }
}

TEST(Launch, OnlyListedConfigsAreAccepted) {
  std::mt19937 random(3);
  std::vector<Shape> shapes = shapes_with_tiers();
  while (shapes.size() < 30) shapes.push_back(random_shape(random));
  std::vector<Call> calls;
  calls.reserve(shapes.size());
  for (const Shape& shape : shapes) calls.push_back(call_of(shape));

  int refused = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    const Call& call = calls[random() % calls.size()];
    const std::vector<Config>& others = calls[random() % calls.size()].configs;
    const Config& config = others[random() % others.size()];
    if (std::ranges::count(call.configs, config) > 0) continue;
    ASSERT_THAT([&] { call.launches({.config = config}, nullptr); },
                ThrowsMessage<Error>(HasSubstr("config")))
        << to_string(config);
    ++refused;
  }
  EXPECT_GT(refused, 500);
}

/// The grid decides where K is cut, and so the result's bits.
TEST(Launch, AGridDoesNotDependOnEarlierCalls) {
  std::mt19937 random(2);
  std::vector<std::pair<Shape, Options>> calls;
  while (calls.size() < 2000) {
    const Shape shape = random_shape(random);
    const std::vector<Config> listed = call_of(shape).configs;
    calls.push_back({shape, {.config = listed[random() % listed.size()]}});
  }
  const auto grids_of = [&](std::size_t index, int device) {
    const auto& [shape, options] = calls[index];
    std::vector<std::tuple<const void*, unsigned, unsigned, int>> grids;
    for (const Launch& launch : call_of(shape, device).launches(options, nullptr)) {
      grids.emplace_back(launch.kernel, launch.blocks, launch.cluster, launch.shared_bytes);
    }
    return grids;
  };

  // No other test uses these two devices.
  std::vector<decltype(grids_of(0, 0))> forwards;
  while (forwards.size() < calls.size()) forwards.push_back(grids_of(forwards.size(), 2));
  for (std::size_t index = calls.size(); index-- > 0;) {
    ASSERT_EQ(grids_of(index, 3), forwards[index]) << to_string(calls[index].second.config);
  }
}

TEST(Launch, IsWhatExplainSays) {
  std::mt19937 random(4);
  std::vector<Shape> shapes = shapes_with_tiers();
  while (shapes.size() < 300) shapes.push_back(random_shape(random));
  std::set<std::string> seen;
  for (const Shape& shape : shapes) {
    const Call call = call_of(shape);
    for (const Config& config : {Config{}, call.configs[random() % call.configs.size()]}) {
      const Options options{Precision::fast, false, config};
      machine().launches.clear();
      const std::vector<Step> steps = call.steps(options, nullptr);
      ASSERT_TRUE(machine().launches.empty());
      const std::vector<Launch> launches = call.launches(options, nullptr);
      ASSERT_EQ(steps.size(), launches.size());
      for (std::size_t i = 0; i < steps.size(); ++i) {
        const Step& step = steps[i];
        EXPECT_EQ(step.blocks, launches[i].blocks);
        seen.insert({step.kernel, step.tier, step.reduction});
        if (step.kernel != "gemm") continue;
        const Cluster cluster = step.config.cluster.value_or(Cluster{});
        EXPECT_EQ(step.reduction == "cluster" ? step.config.split_k : cluster.m * cluster.n,
                  launches[i].cluster);
      }
    }
  }
  EXPECT_THAT(seen, testing::IsSupersetOf({"sort", "gather", "fused_layer", "combine", "fold",
                                           "round", "pack", "split_f16", "int8", "fp8", "f16",
                                           "cluster", "tagged", "flagged"}));
}

/// Makes a context current for a test.
struct Current {
  explicit Current(const cuda_double::Context& context) { machine().context_stack = {&context}; }
  ~Current() { machine().context_stack.clear(); }
};

TEST(Launch, TakesTheOperandsDeviceAndTheCallersStream) {
  static cuda_double::Context contexts[] = {{0}, {1}};
  for (const Shape& shape : shapes_with_tiers()) {
    for (const int device : {0, 1}) {
      const Current other(contexts[1 - device]);
      const auto launches = call_of(shape, device).launches({Precision::fast}, &contexts[device]);
      ASSERT_FALSE(launches.empty());
      for (const Launch& launch : launches) {
        EXPECT_EQ(launch.context->device, device);
        EXPECT_EQ(launch.stream, &contexts[device]);
      }
      EXPECT_THAT(machine().context_stack, testing::ElementsAre(&contexts[1 - device]));
    }
  }
}

TEST(Launch, KeepsTheCallersGreenContext) {
  static const cuda_double::Context green{0, {16}};
  const Current current(green);
  const Launch launch = call_of({.m = 4096, .n = 4096, .k = 4096}).launches({}, nullptr).at(0);
  EXPECT_EQ(launch.context, &green);
  EXPECT_EQ(launch.blocks, 16U);
  EXPECT_THAT(machine().context_stack, testing::ElementsAre(&green));
}

TEST(Launch, FollowsTheSmsOfEachStream) {
  static cuda_double::Context green{0, {8, 8}};
  const Call call = call_of({.m = 4096, .n = 4096, .k = 4096});
  const Options clustered{.config = {.tile_m = 128, .tile_n = 256, .cluster = Cluster{2, 1}}};
  EXPECT_EQ(call.launches(clustered, &green).at(0).blocks, 16U);
  EXPECT_EQ(call.launches(clustered, nullptr).at(0).blocks, 132U);
  EXPECT_EQ(call.launches(clustered, &green).at(0).blocks, 16U);
}

TEST(Launch, HasNoMoreBlocksThanAPartOfAGpuRunsAtOnce) {
  static cuda_double::Context green{0, {16}};
  const Config config{.tile_m = 128, .tile_n = 256, .split_k = 8, .cluster = Cluster{2, 2}};
  const Call call = call_of({.m = 4096, .n = 4096, .k = 4096});
  EXPECT_EQ(call.launches({.config = config}, &green).at(0).blocks, 16U);
}

TEST(Launch, DoesWithoutClustersThatDoNotFit) {
  static cuda_double::Context scattered{0, std::vector<int>(16, 1)};
  std::mt19937 random(5);
  for (int trial = 0; trial < 200; ++trial) {
    for (const Launch& launch : call_of(random_shape(random)).launches({}, &scattered)) {
      ASSERT_EQ(launch.cluster, 1U);
    }
  }
  const Call call = call_of({.m = 256, .n = 256, .k = 256});
  EXPECT_THAT(
      [&] {
        call.launches({.config = {.cluster = Cluster{2, 1}}}, &scattered);
      },
      ThrowsMessage<Error>(HasSubstr("a cluster that fits")));
}

TEST(Launch, AFailureIsAnErrorAndRestoresTheContext) {
  const Call call = call_of({.m = 8, .n = 64, .k = 64}, 1);
  machine().fails_launches = true;
  EXPECT_THAT([&] { call.launches({}, nullptr); },
              ThrowsMessage<Error>(HasSubstr("CUDA failed to launch a kernel")));
  machine().fails_launches = false;
  EXPECT_TRUE(machine().context_stack.empty());
}

// The library remembers devices and their contexts, so these run in a process of their own.

TEST(LaunchDeathTest, OpensNoOtherDevice) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto call_on_second = [] {
    call_of({.m = 8, .n = 64, .k = 64}, 1).launches({}, nullptr);
    std::_Exit(machine().opened_devices == std::set{1} ? 0 : 1);
  };
  EXPECT_EXIT(call_on_second(), testing::ExitedWithCode(0), "");
}

TEST(LaunchDeathTest, AnOldDriverIsNamedBesideTheBuildsVersion) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto describe = [] {
    machine().driver_version = 11'080;
    std::cerr << backends().at(1).description;
    std::_Exit(0);
  };
  EXPECT_EXIT(describe(), testing::ExitedWithCode(0),
              "driver supports CUDA 11.8, but nybl was built with CUDA 1[2-9].*needs driver 5");
}

TEST(Launch, AnOlderCardIsRefused) {
  const Call call = call_of({.m = 8, .n = 64, .k = 64}, cuda_double::kHoppers);
  EXPECT_THAT([&] { call.launches({}, nullptr); },
              ThrowsMessage<Error>(HasSubstr("A100, not a Hopper")));
  EXPECT_TRUE(machine().launches.empty());
}

}  // namespace
}  // namespace nybl
