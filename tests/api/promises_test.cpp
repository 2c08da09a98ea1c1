// What holds for every operation: the same bits each time, in graphs, and from many threads.
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <memory>
#include <thread>

#include "tests/support/device_test.h"
#include "tests/support/feed_forward_case.h"
#include "tests/support/gemm_case.h"
#include "tests/support/list_case.h"

namespace nybl::test {
namespace {

using enum DType;
using enum Storage;
using Cases = std::vector<std::unique_ptr<Case>>;

class Promises : public DeviceTest {
 protected:
  /// Among them are few tiles with a long K, which a GPU splits, and sizes for its 8-bit tiers.
  static Cases every_operation() {
    Cases all = format() == mxfp4 ? plain_and_mxfp4_operations() : scaled_operations();
    for (const auto& test : all) test->upload();
    return all;
  }

  static Cases scaled_operations() {
    Cases all;
    const std::vector<Pairing> pairings = gemm_pairings(format());
    const std::vector<int> ends{3, 3, 40, 80};
    for (const auto& [x, w] : {pairings.front(), pairings.back()}) {
      const bool is_first = all.empty();
      const MatrixSpec one = stored(w, is_first ? packed : plain);
      const MatrixSpec other = stored(w, is_first ? plain : packed);
      for (const GemmSpec& spec :
           {GemmSpec{5, sized(40, 136), sized(512, 4096), stored(x), one},
            {90, sized(40, 136), sized(128, 1024), stored(x), other, ends}}) {
        all.push_back(std::make_unique<GemmCase>(device(), spec));
      }
    }
    const auto [x, w] = usual_pairings(format()).back();
    for (const FeedForwardSpec& spec :
         {FeedForwardSpec{5, sized(128, 512), sized(128, 512), stored(x), stored(w, packed)},
          {2, sized(64, 1056), 160, {bf16}, {format(), packed}, 4},
          {19, sized(64, 160), 160, {bf16}, {format()}, 4}}) {
      all.push_back(std::make_unique<FeedForwardCase>(device(), spec));
    }
    return all;
  }

  /// `usual`, unless a scaled format is being tested.
  static std::vector<Pairing> pairings(const std::vector<std::pair<DType, DType>>& usual,
                                       std::vector<Pairing> (*scaled)(DType)) {
    if (format() != mxfp4) return scaled(format());
    std::vector<Pairing> all;
    all.reserve(usual.size());
    for (const auto& [x, w] : usual) all.push_back({x, w});
    return all;
  }

  static Cases plain_and_mxfp4_operations() {
    Cases all;
    const std::int64_t large = sized(40, 1032);
    for (const GemmSpec& spec : {GemmSpec{5, 136, 4096},
                                 {5, 136, 4096, {f16}, {mxfp4, packed}},
                                 {large, large, 160, {mxfp4}, {mxfp4}},
                                 {90, 136, 1024, {bf16}, {mxfp4}, std::vector{3, 3, 40, 80}}}) {
      all.push_back(std::make_unique<GemmCase>(device(), spec));
    }
    for (const FeedForwardSpec& spec : {FeedForwardSpec{5, 512, 512},
                                        {19, 160, 288, {bf16}, {mxfp4, packed}, 8},
                                        {40, 96, 128, {bf16}, {bf16}, 5},
                                        {.m = 19,
                                        .d = 96,
                                        .h = 128,
                                        .experts = 5,
                                        .activation = {.kind = ActivationKind::relu2},
                                        .gated = false,
                                        .all_experts = 12,
                                        .weigh_input = true}}) {
      all.push_back(std::make_unique<FeedForwardCase>(device(), spec));
    }
    for (const bool list_on_device : {false, true}) {
      all.push_back(std::make_unique<ListCase>(
          device(),
          ListSpec{{{136, 72, 200}, {8, 264, 72}}, bf16, f32, Data::normal, list_on_device}));
    }
    return all;
  }

  static Bytes run(const Case& test, const Scratch& scratch, const Options& options = {}) {
    test.reset_outputs();
    test.launch(scratch.context(), options);
    return test.result();
  }

  /// `launch(first, count, options)` runs the call on those rows alone.
  template <class Launch>
  static void check_invariance(Case& test, const TestTensor& out, Launch launch) {
    for (const Precision precision : {Precision::full, Precision::fast}) {
      const Options options{precision, true};
      ASSERT_TRUE(test.passes(options));
      const Bytes whole = out.bytes();
      const std::int64_t rows = out.host().shape[0];
      const std::int64_t row_bytes = std::ssize(whole) / rows;
      for (const auto& [first, count] :
           {std::pair{0, 1}, {256, 1}, {101, 4}, {7, 16}, {130, 64}, {3, 257}}) {
        out.poison();
        launch(first, count, options);
        const Bytes part = test.result();
        const auto begin = first * row_bytes;
        EXPECT_TRUE(std::equal(&whole[begin], &whole[begin + count * row_bytes], &part[begin]))
            << test.describe() << (precision == Precision::fast ? " fast" : "") << ": " << count
            << " rows from " << first;
        if (failed_enough()) return;
      }
    }
  }

  template <class Args>
  static void call(void (*operation)(const Args&, const Context&, const Options&), const Args& args,
                   const Options& options) {
    const Scratch scratch(device(), workspace_size(args, options));
    operation(args, scratch.context(), options);
    scratch.stream.synchronize();
  }
};

NYBL_INSTANTIATE_ON_EVERY_DEVICE(Promises);
NYBL_INSTANTIATE_WITH_EVERY_SCALED_FORMAT(Promises);

TEST_P(Promises, TheSameBitsWhateverTheWorkspaceHolds) {
  for (const auto& test : every_operation()) {
    for (const Options& options : {Options{}, kFast}) {
      const std::size_t bytes = test->workspace_size(options);
      const Scratch scratch(device(), bytes);
      const Bytes first = run(*test, scratch, options);
      EXPECT_TRUE(run(*test, scratch, options) == first) << "used workspace: " << test->describe();
      scratch.memory.write(Bytes(bytes, 0).data());
      EXPECT_TRUE(run(*test, scratch, options) == first)
          << "zeroed workspace: " << test->describe();
      const Scratch barely_aligned(device(), bytes, kBufferAlignment);
      EXPECT_TRUE(run(*test, barely_aligned, options) == first)
          << "workspace at 16 bytes: " << test->describe();
      EXPECT_TRUE(barely_aligned.memory.bands_intact()) << test->describe();
      if (failed_enough()) return;
    }
  }
}

TEST_P(Promises, GraphsReplayWithNewData) {
  Random random(1);
  for (const auto& test : every_operation()) {
    const Scratch scratch(device(), test->workspace_size({}));
    const Scratch eager(device(), test->workspace_size({}));
    const support::Work replay =
        scratch.stream.capture([&] { test->launch(scratch.context(), {}); });
    for (int round = 0; round < 12; ++round) {
      test->redraw(random);
      test->upload();
      test->reset_outputs();
      // What the last replay left is as much of a trap as poison.
      if (round % 3 == 0) scratch.memory.poison();
      replay();
      const Bytes replayed = test->result();
      if (round % 6 == 5) {
        ASSERT_TRUE(test->is_right()) << "replay " << round << ": " << test->describe();
      }
      ASSERT_TRUE(run(*test, eager) == replayed) << "replay " << round << ": " << test->describe();
    }
  }
}

TEST_P(Promises, CallsInARowShareOneWorkspace) {
  const Cases all = every_operation();
  std::size_t bytes = 0;
  for (const auto& test : all) bytes = std::max(bytes, test->workspace_size({}));
  const Scratch scratch(device(), bytes);
  for (int round = 0; round < sized(2, 20); ++round) {
    for (const auto& test : all) test->launch(scratch.context(), {});
  }
  for (const auto& test : all) EXPECT_TRUE(test->is_right()) << test->describe();
}

TEST_P(Promises, AnAllocatorIsAskedOnceForTheWorkspace) {
  for (const auto& test : every_operation()) {
    const std::size_t bytes = test->workspace_size({});
    const Scratch scratch(device(), bytes);
    std::vector<std::size_t> requests;
    const Context context{.stream = scratch.stream.get(), .allocate = [&](std::size_t wanted) {
                            requests.push_back(wanted);
                            return scratch.memory.buffer();
                          }};
    test->reset_outputs();
    test->launch(context, {});
    EXPECT_TRUE(test->is_right()) << test->describe();
    EXPECT_TRUE(scratch.memory.bands_intact()) << test->describe();
    EXPECT_EQ(requests, std::vector(bytes == 0 ? 0 : 1, bytes)) << test->describe();
  }
}

/// Another thread may change the table between a caller's two steps.
void check_workspace_outlives_its_table(Case& test, const TuningKey& key) {
  std::vector<Config> configs = test.configs();
  const auto bytes = [&](const Config& config) { return test.workspace_size({.config = config}); };
  const auto [least, most] = std::ranges::minmax(configs, {}, bytes);
  if (key.device_type == DeviceType::cpu) {
    ASSERT_LT(bytes(least), bytes({}));
    ASSERT_GT(bytes(most), bytes({}));
  }
  const std::string path = testing::TempDir() + "nybl-workspace-" + std::to_string(getpid());
  const auto use = [&](const TuningRow& row) {
    if (row.config == Config{}) return clear_tuning();
    write_tuning(path, {&row, 1});
    EXPECT_EQ(load_tuning(path), std::vector<std::string>{});
    std::remove(path.c_str());
  };
  for (const auto& [before, after] : {std::pair{Config{}, most}, {least, {}}, {least, most}}) {
    use({key, before});
    const Scratch scratch({key.device_type}, test.workspace_size({}));
    use({key, after});
    test.reset_outputs();
    EXPECT_NO_THROW(test.launch(scratch.context(), {}));
    EXPECT_TRUE(test.is_right()) << to_string(before) << " to " << to_string(after);
    EXPECT_TRUE(scratch.memory.bands_intact());
  }
  clear_tuning();
}

TEST_P(Promises, AWorkspaceStillServesAfterTheTuningTableChanges) {
  GemmCase dense(device(), {70, 136, 512});
  GemmCase grouped(device(), {70, 136, 512, {bf16}, {format()}, std::vector{5, 70}});
  FeedForwardCase block(device(), {70, 128, 256});
  FeedForwardCase layer(device(), {.m = 35, .d = 128, .h = 256, .experts = 3});
  for (Case* test : std::initializer_list<Case*>{&dense, &grouped, &block, &layer}) test->upload();
  check_workspace_outlives_its_table(dense, tuning_key(dense.args()));
  check_workspace_outlives_its_table(grouped, tuning_key(grouped.grouped_args()));
  check_workspace_outlives_its_table(block, tuning_key(block.args()));
  check_workspace_outlives_its_table(layer, tuning_key(layer.moe_args()));
}

TEST_P(Promises, ThreadsAndStreamsAtOnce) {
  const Cases all = every_operation();
  std::vector<Scratch> scratches;
  scratches.reserve(all.size());
  for (const auto& test : all) scratches.emplace_back(device(), test->workspace_size({}));
  const std::int64_t rounds = sized(3, 100);
  {
    std::vector<std::jthread> threads;
    threads.reserve(all.size());
    for (std::size_t index = 0; index < all.size(); ++index) {
      threads.emplace_back([&, index] {
        for (int round = 0; round < rounds; ++round) {
          ASSERT_NO_THROW(all[index]->launch(scratches[index].context(), {}));
        }
      });
    }
  }
  for (const auto& test : all) EXPECT_TRUE(test->is_right()) << test->describe();
}

TEST_P(Promises, GemmIsBatchInvariant) {
  for (const auto& [x, w] :
       pairings(operand_types(), is_large() ? gemm_pairings : usual_pairings)) {
    GemmCase test(device(), {.m = sized(260, 1030),
                             .n = sized(72, 1032),
                             .k = w.fit(sized(544, 2080)),
                             .x = {.dtype = x.dtype, .low_scale = 115, .scaling = x.scaling},
                             .w = stored(w, packed),
                             .bias = f32,
                             .row_step = 29});
    check_invariance(test, test.out, [&](int first, int count, const Options& options) {
      GemmArgs args = test.args();
      args.x = slice_rows(args.x, first, count);
      args.out = slice(args.out, 0, first, count);
      call(gemm, args, options);
    });
  }
}

TEST_P(Promises, GroupedGemmIsBatchInvariant) {
  const std::vector<int> ends{3, 3, 103, 140, 300};
  for (const auto& [x, w] :
       pairings({{bf16, bf16}, {bf16, mxfp4}, {mxfp4, mxfp4}}, usual_pairings)) {
    GemmCase test(
        device(),
        {300, 72, w.fit(sized(544, 2080)), {.dtype = x.dtype, .low_scale = 115}, stored(w), ends});
    check_invariance(test, test.out, [&](int first, int count, const Options& options) {
      const TestTensor moved(device(), i32, {std::ssize(ends)});
      moved.fill([&](const Dims& index) { return std::clamp(ends[index[0]] - first, 0, count); });
      moved.upload();
      call(grouped_gemm,
           {slice_rows(test.x.view(), first, count), test.w.view(), moved.view(),
            slice(test.out.view(), 0, first, count)},
           options);
    });
  }
}

TEST_P(Promises, SwigluAndMoeAreBatchInvariant) {
  for (const std::optional<std::int64_t> experts : {std::optional<std::int64_t>(), {4}}) {
    for (const auto& [x, w] : pairings({{bf16, bf16}, {bf16, mxfp4}}, usual_pairings)) {
      FeedForwardCase test(device(), {.m = 300,
                                      .d = w.fit(sized(160, 1056)),
                                      .h = w.fit(sized(160, 1120)),
                                      .x = stored(x),
                                      .w = stored(w, packed),
                                      .experts = experts,
                                      .out = f32,
                                      .row_step = 7});
      check_invariance(test, test.out, [&](int first, int count, const Options& options) {
        const auto rows = [&](const TestTensor& all) { return slice(all.view(), 0, first, count); };
        const FeedForward ffn = test.args().ffn;
        if (!experts) return call(swiglu, {rows(test.x.values()), ffn, rows(test.out)}, options);
        call(moe, {rows(test.x.values()), ffn, rows(test.ids), rows(test.weights), rows(test.out)},
             options);
      });
    }
  }
}

}  // namespace
}  // namespace nybl::test
