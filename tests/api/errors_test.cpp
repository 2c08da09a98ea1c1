#include <cmath>
#include <limits>

#include "tests/support/device_test.h"
#include "tests/support/feed_forward_case.h"
#include "tests/support/gemm_case.h"
#include "tests/support/spoiler.h"

namespace nybl::test {
namespace {

using enum DType;

constexpr std::int64_t kHuge = std::numeric_limits<std::int64_t>::max();

MXFP4& blocks(Operand& operand) { return std::get<MXFP4>(operand); }

NYBL_ON_EVERY_DEVICE(Errors);

TEST_P(Errors, Gemm) {
  GemmCase good(device(), {.m = 8, .n = 32, .k = 64, .w = {mxfp4}, .bias = f32});
  good.upload();
  const Scratch scratch(device(), good.workspace_size({}));
  using A = GemmArgs;
  const Spoiler<A> spoil(
      "gemm", good.args(), [&](const A& a) { gemm(a, scratch.context()); }, good.out);
  spoil({"x: expected shape [M, K]", "rank 3"}, [](A& a) { tensor(a.x).rank = 3; });
  spoil({"x: expected shape", "rank 9"}, [](A& a) { tensor(a.x).rank = 9; });
  spoil({"x: expected type", "got i32"}, [](A& a) { tensor(a.x).dtype = i32; });
  spoil({"x: ", "got mxfp4"}, [](A& a) { tensor(a.x).dtype = mxfp4; });
  spoil({"x: expected M from 0 to 2147483647", "[-1, 64]"},
        [](A& a) { tensor(a.x).shape[0] = -1; });
  spoil({"x: expected K from 0"}, [](A& a) { tensor(a.x).shape[1] = std::int64_t{1} << 31; });
  spoil({"x: ", "2^48"}, [](A& a) { tensor(a.x).shape = {1 << 30, 1 << 30}; });
  spoil({"x: ", "address space"}, [](A& a) { tensor(a.x).strides[0] = kHuge; });
  spoil({"x: ", "address space"}, [](A& a) { tensor(a.x).strides[0] = -kHuge - 1; });
  spoil({"x: ", "null"}, [](A& a) { tensor(a.x).data = nullptr; });
  spoil({"x: ", "aligned to 2"}, [](A& a) { move_by_bytes(tensor(a.x).data, 1); });
  spoil({"x: ", "packed"}, [](A& a) { a.x = Packed{}; });
  spoil({"w: expected shape [N, K=62], got [32, 64]"}, [](A& a) { tensor(a.x).shape[1] = 62; });
  spoil({"w: expected type bf16 or mxfp4 or fp8 or nvfp4 or int4, got f16"},
        [](A& a) { tensor(a.w = a.x).dtype = f16; });
  spoil({"w: expected type mxfp4, got bf16"}, [](A& a) { std::swap(a.x, a.w); });
  spoil({"w.codes: expected type u8"}, [](A& a) { blocks(a.w).codes.dtype = bf16; });
  spoil({"w.scales: expected shape [N=32, ceil(K/32)=2], got [32, 1]"},
        [](A& a) { blocks(a.w).scales.shape[1] = 1; });
  spoil({"w.scales: ", "multiples of [32, 8]"}, [](A& a) { blocks(a.w).preshuffled = true; });
  spoil({"w.codes: ", "multiples of [16, 32]"},
        [](A& a) { blocks(a.w).preshuffled = true, blocks(a.w).codes.shape[0] = 24; });
  spoil({"w.codes: ", "dense"}, [](A& a) {
    blocks(a.w).preshuffled = true, blocks(a.w).codes.strides = {1, 32};
  });
  spoil({"w: ", "null"}, [](A& a) { a.w = Packed{nullptr, mxfp4, a.out.device, 2, {32, 64}}; });
  spoil({"w: ", "aligned to 16"}, [](A& a) {
    a.w = Packed{
        static_cast<const char*>(blocks(a.w).codes.data) + 8, mxfp4, a.out.device, 2, {32, 64}};
  });
  spoil({"bias: expected shape [N=32], got [31]"}, [](A& a) { a.bias->shape[0] = 31; });
  spoil({"bias: expected device", "like x", "rocm:3"}, [](A& a) {
    a.bias->device = {DeviceType::rocm, 3};
  });
  spoil({"out: expected shape [M=8, N=32], got [32, 8]"}, [](A& a) { a.out.shape = {32, 8}; });
  spoil({"out: expected type bf16 or f16 or f32, got f64"}, [](A& a) { a.out.dtype = f64; });
  spoil({"out: ", "overlap itself"}, [](A& a) { a.out.strides[0] = 0; });
  spoil({"out: ", "overlap itself"}, [](A& a) { a.out.strides[0] = 31; });
  spoil({"out: ", "overlap x"}, [](A& a) { tensor(a.x).data = a.out.data; });
  spoil({"out: ", "overlap bias"},
        [](A& a) { a.bias->data = static_cast<float*>(a.out.data) + 255; });
  spoil({"out: ", "overlap w.scales"}, [](A& a) { blocks(a.w).scales.data = a.out.data; });
  if (on_gpu()) spoil({"x: ", "cpu only"}, [](A& a) { tensor(a.x).dtype = f32; });
}

TEST_P(Errors, WorkspaceAndOptions) {
  FeedForwardCase good(device(), {8, 64, 64});
  good.upload();
  const std::size_t bytes = good.workspace_size({});
  const Scratch scratch(device(), bytes + 16);
  struct A {
    Buffer workspace;
    Options options{};
    decltype(Context::allocate) allocate{};
  };
  const Spoiler<A> spoil(
      "swiglu", {scratch.memory.buffer()},
      [&](const A& a) {
        good.launch({nullptr, a.workspace, a.allocate}, a.options);
      },
      good.out);
  spoil(
      {"workspace: expected at least " + std::to_string(bytes), "got " + std::to_string(bytes - 1)},
      [&](A& a) { a.workspace.bytes = bytes - 1; });
  spoil({"workspace: ", "null"}, [](A& a) { a.workspace.data = nullptr; });
  spoil({"workspace: ", "aligned to 16"}, [](A& a) { move_by_bytes(a.workspace.data, 8); });
  spoil({"", "workspace", "overlap"}, [&](A& a) { a.workspace.data = good.out.view().data; });
  spoil({"", "workspace", "overlap"},
        [&](A& a) { a.workspace.data = good.x.values().view().data; });
  // An allocator's buffer is checked as the caller's own would be, even beside a good workspace.
  const auto allocating = [](Buffer buffer) {
    return [=](A& a) { a.allocate = [=](std::size_t) { return buffer; }; };
  };
  spoil({"workspace: expected at least"}, allocating({scratch.memory.data(), bytes - 1}));
  spoil({"workspace: ", "null"}, allocating({nullptr, bytes}));
  spoil({"", "workspace", "overlap"}, allocating({good.out.view().data, bytes}));
  const Context out_of_memory{.allocate = [](std::size_t) -> Buffer { throw std::bad_alloc(); }};
  EXPECT_THROW(good.launch(out_of_memory, {}), std::bad_alloc);
  EXPECT_TRUE(good.out.unchanged());

  spoil({"config: ", "Config(tile_m=7)", "tile_m=16, tile_n=64, tile_k=64"},
        [](A& a) { a.options.config.tile_m = 7; });
  spoil({"config: ", "Config(split_k=0, cluster=3x1)"}, [](A& a) {
    a.options.config = {.split_k = 0, .cluster = Cluster{3, 1}};
  });
  spoil({"precision: ", "got 9"}, [](A& a) { a.options.precision = static_cast<Precision>(9); });
}

TEST_P(Errors, GroupedGemm) {
  GemmCase good(device(), {.m = 8, .n = 32, .k = 64, .ends = std::vector{3, 8}, .bias = f32});
  good.upload();
  const Scratch scratch(device(), good.workspace_size({}));
  using A = GroupedGemmArgs;
  const Spoiler<A> spoil(
      "grouped_gemm", good.grouped_args(), [&](const A& a) { grouped_gemm(a, scratch.context()); },
      good.out);
  spoil({"w: expected shape [E, N, K=64]", "rank 2"}, [](A& a) { a.w = a.x; });
  spoil({"w: expected E from 0 to 4096"}, [](A& a) { tensor(a.w).shape[0] = 4097; });
  spoil({"ends: expected type i32, got i64"}, [](A& a) { a.ends.dtype = i64; });
  spoil({"ends: expected shape [E=2], got [1]"}, [](A& a) { a.ends.shape[0] = 1; });
  spoil({"bias: expected shape [E=2, N=32]"}, [](A& a) { a.bias->rank = 1; });
  spoil({"out: ", "overlap ends"}, [](A& a) { a.ends.data = a.out.data; });
}

TEST_P(Errors, GemmList) {
  const TestTensor in(device(), bf16, {16, 16});
  const TestTensor out(device(), f32, {16, 32});
  using A = std::vector<ListProblem>;
  const A good{{in.view(), in.view(), slice(out.view(), 1, 0, 16)},
               {in.view(), in.view(), slice(out.view(), 1, 16, 16)}};
  const Scratch scratch(device(), workspace_size(GemmListArgs{good}));
  const Spoiler<A> spoil(
      "gemm_list", good, [&](const A& a) { gemm_list({a}, scratch.context()); }, out);
  spoil({"problems[1].x: expected type bf16, got f16"}, [](A& a) { a[1].x.dtype = f16; });
  spoil({"problems[1].w: expected shape [N, K=16]"}, [](A& a) { a[1].w.shape[1] = 8; });
  spoil({"problems[1].out: expected type f32, got bf16"}, [](A& a) { a[1].out.dtype = bf16; });
  spoil({"problems[0].out: ", "overlap problems[1].out"},
        [](A& a) { move_by_bytes(a[1].out.data, -4); });
  spoil({"problems[0].out: ", "overlap problems[1].x"}, [](A& a) { a[1].x.data = a[0].out.data; });

  EXPECT_TRUE(fails_with(
      [&] {
        gemm_list({nullptr, 1, bf16, f32, device()}, {});
      },
      {"problems", "null"}));
  EXPECT_TRUE(fails_with(
      [&] {
        gemm_list({nullptr, -1, bf16, f32, device()}, {});
      },
      {"problems", "-1"}));
  EXPECT_TRUE(fails_with(
      [&] {
        gemm_list({nullptr, 0, mxfp4, f32, device()}, {});
      },
      {"in_dtype", "mxfp4"}));
}

TEST_P(Errors, Moe) {
  FeedForwardCase good(device(),
                       {.m = 8, .d = 64, .h = 32, .experts = 3, .bias = f32, .all_experts = 5});
  good.upload();
  const Scratch scratch(device(), good.workspace_size({}));
  using A = MoeArgs;
  const Spoiler<A> spoil(
      "moe", good.moe_args(), [&](const A& a) { moe(a, scratch.context()); }, good.out);
  spoil({"up: expected shape [E=3, H=32, D=64]"}, [](A& a) { tensor(a.ffn.up).shape[0] = 2; });
  spoil({"up: expected type bf16, got f16"}, [](A& a) { tensor(a.ffn.up).dtype = f16; });
  spoil({"down: expected shape [E=3, D=64, H=32], got [3, 32, 64]"},
        [](A& a) { a.ffn.down = a.ffn.up; });
  spoil({"down_bias: expected shape [E=3, D=64]"}, [](A& a) { a.ffn.down_bias = a.ffn.up_bias; });
  spoil({"limit: ", "got -1"}, [](A& a) { a.ffn.activation.limit = -1; });
  spoil({"alpha: ", "nan"}, [](A& a) { a.ffn.activation.alpha = kNan; });
  spoil({"ids: expected type i32 or i64"}, [](A& a) { a.ids.dtype = f32; });
  spoil({"ids: expected top_k from 0 to 32"}, [](A& a) { a.ids.shape[1] = 33; });
  spoil({"weights: expected shape [T=8, top_k=2]"}, [](A& a) { a.weights.shape[1] = 1; });
  spoil({"", "T*top_k from 0 to 2147483647"},
        [](A& a) { a.x.shape[0] = a.ids.shape[0] = a.weights.shape[0] = 1 << 30; });
  spoil({"expert_map: expected type i32, got i64"}, [](A& a) { a.expert_map->dtype = i64; });
  spoil({"expert_map: expected shape", "rank 2"}, [](A& a) { a.expert_map = a.ids; });
  spoil({"expert_map: ", "null"}, [](A& a) { a.expert_map->data = nullptr; });
  spoil({"expert_map: expected device"}, [](A& a) { a.expert_map->device = {DeviceType::rocm}; });
  spoil({"out: ", "overlap expert_map"}, [](A& a) { a.expert_map->data = a.out.data; });

  // `out` may be x itself, and no other view of it.
  spoil({"out: ", "overlap x"}, [](A& a) { a.x = a.out, move_by_bytes(a.x.data, 2); });
  spoil({"out: ", "overlap x"}, [](A& a) { a.x = a.out, a.x.strides = {1, 8}; });
  spoil({"out: ", "overlap x"}, [](A& a) { a.x = a.out, a.x.strides[0] = 0; });
  spoil({"out: ", "overlap x"}, [](A& a) { a.x = a.out, a.out.dtype = f16; });
  spoil({"out: ", "overlap itself"}, [](A& a) { a.out.strides[0] = 0, a.x = a.out; });
  spoil({"out: ", "overlap weights"}, [](A& a) { a.x = a.out, a.weights.data = a.out.data; });
}

TEST_P(Errors, Swiglu) {
  FeedForwardCase good(device(), {.m = 8, .d = 64, .h = 32, .bias = f32});
  good.upload();
  const Scratch scratch(device(), good.workspace_size({}));
  using A = SwigluArgs;
  const Spoiler<A> spoil(
      "swiglu", good.args(), [&](const A& a) { swiglu(a, scratch.context()); }, good.out);
  const auto with = [](const Activation& bad) { return [=](A& a) { a.ffn.activation = bad; }; };
  spoil({"activation: ", "got 9"}, with({.kind = static_cast<ActivationKind>(9)}));
  spoil({"limit: ", "None", "got 0"}, with({.limit = 0}));
  spoil({"limit: ", "nan"}, with({.limit = kNan}));
  spoil({"alpha: ", "got 2"}, with({.alpha = 2, .kind = ActivationKind::gelu}));
  for (const float cap : std::vector<float>{0, -1, HUGE_VALF, kNan}) {
    spoil({"gate_cap: "}, with({.kind = ActivationKind::situ, .gate_cap = cap}));
    spoil({"up_cap: "}, with({.kind = ActivationKind::situ, .up_cap = cap}));
  }
  spoil({"gate_bias: ", "without a gate"}, [](A& a) { a.ffn.gate.reset(); });
  spoil({"up_offset: ", "without a gate"}, [](A& a) {
    a.ffn = {.gate = std::nullopt, .up = a.ffn.up, .down = a.ffn.down, .activation = kGptOss};
  });
  spoil({"up: expected shape [H, D=64]"}, [](A& a) {
    a.ffn = {std::nullopt, a.ffn.down, a.ffn.down};
  });
  spoil({"out: ", "overlap x"}, [](A& a) { a.x = a.out; });
}

TEST_P(Errors, Route) {
  const TestTensor logits(device(), f32, {4, 8});
  const TestTensor ids(device(), i32, {4, 3});
  const TestTensor weights(device(), f32, {4, 3});
  using A = RouteArgs;
  const Spoiler<A> spoil(
      "route", {logits.view(), ids.view(), weights.view()}, [](const A& a) { route(a); }, ids);
  spoil({"top_k: ", "the 2 experts", "got 3"}, [](A& a) { a.logits.shape[1] = 2; });
  spoil({"top_k: ", "the 2 experts"}, [](A& a) { a.routing.groups = 4; });
  spoil({"groups: ", "E=8", "got 3"}, [](A& a) { a.routing.groups = 3; });
  spoil({"groups: ", "got 0"}, [](A& a) { a.routing.groups = 0; });
  spoil({"groups: ", "2 experts in a group"},
        [](A& a) { a.routing = {.groups = 8, .top_groups = 4}; });
  spoil({"top_groups: ", "got 2"}, [](A& a) { a.routing.top_groups = 2; });
  spoil({"group_score: ", "got 9"},
        [](A& a) { a.routing.group_score = static_cast<GroupScore>(9); });
  spoil({"scale: "}, [](A& a) { a.routing.scale = kNan; });
  spoil({"weights: expected type f32"}, [](A& a) { a.weights.dtype = bf16; });
  spoil({"ids: ", "overlap weights"}, [](A& a) { a.weights.data = a.ids.data; });
}

TEST_P(Errors, Formats) {
  const TestTensor x(device(), bf16, {4, 64});
  const TestMatrix q(device(), {mxfp4}, {4, 64});
  struct A {
    Tensor x;
    MutableMXFP4 q;
  };
  const A good{x.view(), {q.values().view(), q.scales().view()}};
  const Spoiler<A> spoil(
      "quantize", good, [](const A& a) { quantize(a.x, a.q); }, q.values());
  spoil({"x: expected an even K", "[4, 63]"}, [](A& a) { a.x.shape[1] = 63; });
  spoil({"x: expected shape [R, K]", "rank 1"}, [](A& a) { a.x.rank = 1; });
  spoil({"out: expected shape [R=4, K=64], got [4, 32]"}, [](A& a) { a.q.codes.shape[1] = 16; });
  spoil({"out.codes: ", "overlap out.scales"}, [](A& a) { a.q.scales.data = a.q.codes.data; });
  EXPECT_TRUE(fails_with([&] { dequantize(good.q, slice(x.view(), 0, 0, 3)); },
                         {"dequantize: out: expected shape [R=4"}));

  const GuardedMemory storage(device(), packed_size(good.x), 0, kBufferAlignment);
  EXPECT_TRUE(fails_with(
      [&] {
        pack(good.x, {storage.data(), storage.buffer().bytes - 1});
      },
      {"pack: storage: expected at least"}));
  const Packed packed = pack(good.x, storage.buffer());
  EXPECT_EQ(packed_size(packed), storage.buffer().bytes);
  EXPECT_TRUE(fails_with([&] { pack(packed, storage.buffer()); }, {"pack: w: ", "packed weights"}));
  EXPECT_TRUE(fails_with([&] { unpack(packed, good.q); },
                         {"unpack: packed: expected type mxfp4, got bf16"}));
}

}  // namespace
}  // namespace nybl::test
