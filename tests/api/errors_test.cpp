#include <cmath>
#include <limits>
#include <set>

#include "tests/support/device_test.h"
#include "tests/support/feed_forward_case.h"
#include "tests/support/gemm_case.h"

namespace nybl::test {
namespace {

using enum DType;
using Words = std::vector<std::string>;

constexpr std::int64_t kHuge = std::numeric_limits<std::int64_t>::max();

Tensor& tensor(Operand& operand) { return std::get<Tensor>(operand); }
MXFP4& blocks(Operand& operand) { return std::get<MXFP4>(operand); }

template <class Void>
void move_by_bytes(Void*& data, int bytes) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const char, char>;
  data = static_cast<Byte*>(data) + bytes;
}

/// Spoils a good call in one way at a time, and checks the message and that nothing was written.
template <class Args>
class Spoiler {
 public:
  using Call = std::function<void(const Args&)>;

  Spoiler(std::string operation, const Args& args, Call call, TestTensor out)
      : operation_(std::move(operation)),
        args_(args),
        call_(std::move(call)),
        out_(std::move(out)) {
    EXPECT_NO_THROW(call_(args_));
    out_.poison();
    out_.download();
  }

  void operator()(Words words, const std::function<void(Args&)>& spoil) const {
    Args bad = args_;
    spoil(bad);
    words[0] = operation_ + ": " + words[0];
    EXPECT_TRUE(fails_with([&] { call_(bad); }, words)) << words[0];
    EXPECT_TRUE(out_.unchanged()) << words[0];
  }

 private:
  std::string operation_;
  Args args_;
  Call call_;
  TestTensor out_;
};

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

FP8& fp8_of(Operand& operand) { return std::get<FP8>(operand); }
NVFP4& nvfp4_of(Operand& operand) { return std::get<NVFP4>(operand); }
INT4& int4_of(Operand& operand) { return std::get<INT4>(operand); }

/// Gives `visit` a spoiler of a `grouped_gemm` of [8, 128] and [2, 64, 128].
void spoil_product(Device device, const Pairing& types,
                   const std::function<void(const Spoiler<GroupedGemmArgs>&)>& visit) {
  GemmCase good(device, {8, 64, 128, stored(types.x), stored(types.w), std::vector{3, 8}});
  good.upload();
  const Scratch scratch(device, good.workspace_size({}));
  visit({"grouped_gemm", good.grouped_args(),
         [&](const GroupedGemmArgs& a) { grouped_gemm(a, scratch.context()); }, good.out});
}

TEST_P(Errors, Fp8) {
  using A = GroupedGemmArgs;
  spoil_product(device(), {kFp8Activations, {fp8, {{32, 64}, f32}}}, [](const Spoiler<A>& spoil) {
    const std::string valid =
        "w: expected f32 or u8 scales for blocks as wide as a row or a multiple of 32";
    spoil({valid, "got f32 scales for blocks of 32 x 48 at K=128"},
          [](A& a) { fp8_of(a.w).block.cols = 48; });
    for (const Block block : {Block{0, 64}, {32, 0}, {-32, 64}, {32, -64}}) {
      spoil({valid}, [&](A& a) { fp8_of(a.w).block = block; });
    }
    spoil({valid, "got bf16 scales"}, [](A& a) { fp8_of(a.w).scales.dtype = bf16; });
    spoil({"w.values: expected type u8, got bf16"}, [](A& a) { fp8_of(a.w).values.dtype = bf16; });
    spoil({"w.values: expected a tensor of a plain type, got fp8"},
          [](A& a) { fp8_of(a.w).values.dtype = fp8; });
    spoil({"w.values: expected shape [E, N, K=128], got [2, 64, 64]"},
          [](A& a) { fp8_of(a.w).values.shape[2] = 64; });
    spoil({"w.scales: expected shape [E=2, blocks down=1, blocks across=1], got [2, 2, 2]"},
          [](A& a) { fp8_of(a.w).block = {}; });
    spoil({"x.scales: expected shape [blocks down=1, blocks across=1], got [8, 1]"},
          [](A& a) { fp8_of(a.x).block = {}; });
    spoil({"w.scales: ", "null"}, [](A& a) { fp8_of(a.w).scales.data = nullptr; });
    spoil({"w.scales: ", "aligned to 4"}, [](A& a) { move_by_bytes(fp8_of(a.w).scales.data, 2); });
    spoil({"out: ", "overlap x.scales"}, [](A& a) { fp8_of(a.x).scales.data = a.out.data; });
    for (const int rows : {1, 16}) {
      spoil(
          {"w: expected FP8 weights in blocks of one whole row, or of all rows or a multiple of 32",
           std::to_string(rows) + " x 64"},
          [&](A& a) {
            FP8& w = fp8_of(a.w);
            w.block.rows = rows, w.scales.shape[1] = 64 / rows, w.scales.strides[1] = 0;
          });
    }
    spoil({"w: expected type fp8, got mxfp4"}, [](A& a) { a.w = MXFP4{}; });
    spoil({"w: expected type fp8, got int4"}, [](A& a) { a.w = INT4{}; });
    spoil({"x: expected type bf16 or f16 or f32 or mxfp4 or fp8, got nvfp4"},
          [](A& a) { a.x = NVFP4{}; });
    spoil({"x: ", "got int4"}, [](A& a) { a.x = INT4{}; });

    const auto packed = [](DType dtype, const Scaling& scaling) {
      return [=](A& a) {
        a.x = Tensor(fp8_of(a.x).values.data, bf16, a.out.device, {8, 128}, {0, 1});
        a.w = Packed{fp8_of(a.w).values.data, dtype, a.out.device, 3, {2, 64, 128}, scaling};
      };
    };
    spoil({valid, "0 x 0"}, packed(fp8, {}));
    spoil({valid, "with zeros"}, packed(fp8, {{}, f32, true}));
    spoil({"w: expected FP8 weights in blocks"}, packed(fp8, {{1, 32}, f32}));
    spoil({"w: expected u8 scales for blocks of 1 x 16", "1 x 32"}, packed(nvfp4, {{1, 32}}));
    spoil({"w: expected bf16 or f16 scales", "2 x 32"}, packed(int4, {{2, 32}, bf16}));
    spoil({"w: expected bf16 or f16 scales", "1 x 96"}, packed(int4, {{1, 96}, bf16}));
    spoil({"w: expected no scaling"}, packed(mxfp4, {{1, 32}}));
  });
}

TEST_P(Errors, Nvfp4) {
  using A = GroupedGemmArgs;
  spoil_product(device(), {bf16, nvfp4}, [](const Spoiler<A>& spoil) {
    spoil({"w: expected shape [E, N, K=128], got [2, 64, 64]"},
          [](A& a) { nvfp4_of(a.w).codes.shape[2] = 32; });
    spoil({"w: expected an even K, got 127"}, [](A& a) {
      tensor(a.x).shape[1] = 127;
      a.w = Packed{nullptr, nvfp4, a.out.device, 3, {2, 64, 127}, {{1, 16}}};
    });
    spoil({"w.scales: expected shape [E=2, blocks down=64, blocks across=8], got [2, 64, 4]"},
          [](A& a) { nvfp4_of(a.w).scales.shape[2] = 4; });
    spoil({"w.scales: expected type u8, got f32"}, [](A& a) { nvfp4_of(a.w).scales.dtype = f32; });
    spoil({"w.global_scale: expected shape [E=2]", "rank 0"},
          [](A& a) { nvfp4_of(a.w).global_scale.rank = 0; });
    spoil({"w.global_scale: expected type f32, got bf16"},
          [](A& a) { nvfp4_of(a.w).global_scale.dtype = bf16; });
    spoil({"w.global_scale: ", "null"}, [](A& a) { nvfp4_of(a.w).global_scale.data = nullptr; });
    spoil({"w.global_scale: expected device"},
          [](A& a) { nvfp4_of(a.w).global_scale.device = {DeviceType::rocm}; });
    spoil({"out: ", "overlap w.global_scale"},
          [](A& a) { nvfp4_of(a.w).global_scale.data = a.out.data; });
  });
}

TEST_P(Errors, Int4) {
  using A = GroupedGemmArgs;
  spoil_product(device(), {bf16, {int4, {{1, 32}, f16, true}}}, [](const Spoiler<A>& spoil) {
    const std::string valid =
        "w: expected bf16 or f16 scales for equal groups, each a row or a multiple of 32";
    spoil({valid, "got f32 scales for blocks of 1 x 32, with zeros at K=128"},
          [](A& a) { int4_of(a.w).scales.dtype = f32; });
    for (const int groups : {3, 8, 200})
      spoil({valid}, [&](A& a) { int4_of(a.w).scales.shape[2] = groups; });
    spoil({"w.scales: expected shape", "got [2, 64, 0]"},
          [](A& a) { int4_of(a.w).scales.shape[2] = 0; });
    spoil({"w.scales: expected shape", "rank 2"}, [](A& a) { int4_of(a.w).scales.rank = 2; });
    spoil({"w.codes: expected type u8, got i32"}, [](A& a) { int4_of(a.w).codes.dtype = i32; });
    spoil({"w.zeros: expected type u8, got f16"}, [](A& a) { int4_of(a.w).zeros->dtype = f16; });
    spoil({"w.zeros: expected shape [E=2, blocks down=64, blocks across=4], got [2, 64, 2]"},
          [](A& a) { int4_of(a.w).zeros->shape[2] = 2; });
    spoil({"out: ", "overlap w.zeros"}, [](A& a) { int4_of(a.w).zeros->data = a.out.data; });
  });
}

TEST_P(Errors, ScaledLayers) {
  FeedForwardCase good(device(), {8, 64, 64, {bf16}, stored({int4, {{1, 32}, bf16, true}})});
  good.upload();
  const Scratch scratch(device(), good.workspace_size({}));
  using A = SwigluArgs;
  const Spoiler<A> spoil(
      "swiglu", good.args(), [&](const A& a) { swiglu(a, scratch.context()); }, good.out);
  spoil({"up: expected bf16 scales for blocks of 1 x 32, with zeros, like gate, got f16 scales"},
        [](A& a) { int4_of(a.ffn.up).scales.dtype = f16; });
  spoil({"up: ", "like gate"}, [](A& a) { int4_of(a.ffn.up).zeros.reset(); });
  spoil({"up: expected type int4, got fp8"}, [](A& a) { a.ffn.up = FP8{}; });
  spoil({"down: expected type int4, got nvfp4"}, [](A& a) { a.ffn.down = NVFP4{}; });
}

TEST_P(Errors, ScaledFormats) {
  const TestTensor x(device(), bf16, {4, 64});
  const TestMatrix q(device(), {int4}, {4, 64});
  struct A {
    Tensor x;
    MutableINT4 q;
  };
  const A good{x.view(), {q.values().view(), q.scales().view()}};
  const Spoiler<A> spoil(
      "quantize", good, [](const A& a) { quantize(a.x, a.q); }, q.values());
  spoil({"x: expected an even K", "[4, 63]"}, [](A& a) { a.x.shape[1] = 63; });
  spoil({"out: expected shape [R=4, K=64], got [4, 32]"}, [](A& a) { a.q.codes.shape[1] = 16; });
  spoil({"out.codes: ", "overlap out.zeros"}, [](A& a) { a.q.zeros = slice(a.q.codes, 1, 0, 2); });
  spoil({"out.scales: ", "overlap itself"}, [](A& a) { a.q.scales.strides[0] = 0; });
  EXPECT_TRUE(fails_with([&] { dequantize(INT4(good.q), slice(x.view(), 0, 0, 3)); },
                         {"dequantize: out: expected shape [R=4"}));

  const GuardedMemory storage(device(), packed_size(q.view()), 0, kBufferAlignment);
  const Packed packed = pack(q.view(), storage.buffer());
  const auto unpacks_to = [&](const Format& other) {
    return [&, other] {
      unpack(packed, TestMatrix(device(), stored(other), {4, 64}).plain_parts().scaled());
    };
  };
  EXPECT_TRUE(fails_with(unpacks_to(nvfp4), {"unpack: packed: expected type nvfp4, got int4"}));
  EXPECT_TRUE(
      fails_with(unpacks_to({int4, {{1, 64}, bf16}}),
                 {"unpack: out: expected bf16 scales for blocks of 1 x 32, got", "1 x 64"}));
  EXPECT_TRUE(fails_with([&] { unpack(packed, x.view()); }, {"unpack: packed: ", "got int4"}));
  const TestMatrix activations(device(), stored({fp8, {{1, 32}, f32}}), {4, 64});
  EXPECT_TRUE(fails_with([&] { packed_size(activations.view()); },
                         {"pack: w: expected FP8 weights in blocks"}));
}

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
  EXPECT_EQ(names, (Words{"cpu", "hopper", "gfx950"}));
}

/// A random view of `memory`, and the elements that it covers.
std::pair<MutableTensor, std::multiset<std::int64_t>> random_view(Random& random, float* memory,
                                                                  std::int64_t rows,
                                                                  std::int64_t cols) {
  const std::int64_t first = random.integer(60, 90);
  const auto stride = [&] { return pick<std::int64_t>(random, {-8, -1, 0, 1, 1, 2, 3, 8, 8, 16}); };
  const MutableTensor view(memory + first, f32, {}, {rows, cols}, {stride(), stride()});
  std::multiset<std::int64_t> covered;
  for (std::int64_t at = 0; at < rows * cols; ++at)
    covered.insert(first + at / cols * view.strides[0] + at % cols * view.strides[1]);
  return {view, covered};
}

TEST(Overlap, IsNeverMissedAndMostDisjointViewsAreAccepted) {
  Random random(1);
  std::vector<float> memory(400);
  std::vector<std::byte> workspace(1 << 22);
  int disjoint = 0;
  int accepted = 0;
  for (int trial = 0; trial < 6000; ++trial) {
    const std::int64_t rows = random.integer(1, 4);
    const std::int64_t cols = random.integer(1, 4);
    const auto [x, read] = random_view(random, memory.data(), rows, cols);
    const auto [out, written] = random_view(random, memory.data(), rows, cols);
    const Tensor w(&memory[300], f32, {}, {cols, cols});
    std::vector<ListProblem> list{{x, w, out}};
    // Long lists are checked in another way.
    for (int extra = 0; extra < trial % 2 * 16; ++extra)
      list.push_back(
          {slice(w, 0, 0, 1), slice(w, 0, 0, 1), {&memory[350 + extra], f32, {}, {1, 1}}});

    bool shares = false;
    for (const std::int64_t element : written)
      shares |= written.count(element) + read.count(element) > 1;
    const bool refused = fails_with(
        [&] {
          gemm_list({list}, {nullptr, {workspace.data(), workspace.size()}});
        },
        {"overlap"});
    ASSERT_TRUE(refused || !shares) << "trial " << trial;
    disjoint += shares ? 0 : 1;
    accepted += refused ? 0 : 1;
  }
  EXPECT_GT(accepted, disjoint * 3 / 4);
}

}  // namespace
}  // namespace nybl::test
