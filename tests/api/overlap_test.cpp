#include <set>

#include "tests/support/device_test.h"
#include "tests/support/test_tensor.h"

namespace nybl::test {
namespace {

using enum DType;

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
