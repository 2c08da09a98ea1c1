#include "tests/support/device_test.h"
#include "tests/support/feed_forward_case.h"
#include "tests/support/gemm_case.h"
#include "tests/support/spoiler.h"

namespace nybl::test {
namespace {

using enum DType;

NYBL_ON_EVERY_DEVICE(ScaledErrors);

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

TEST_P(ScaledErrors, Fp8) {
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

TEST_P(ScaledErrors, Nvfp4) {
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

TEST_P(ScaledErrors, Int4) {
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

TEST_P(ScaledErrors, Layers) {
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

TEST_P(ScaledErrors, Formats) {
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

}  // namespace
}  // namespace nybl::test
