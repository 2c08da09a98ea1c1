#include <gtest/gtest.h>
#include <omp.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cfenv>
#include <filesystem>
#include <string>

#include "fixture.h"
#include "nybl/reference.h"

namespace nybl::cpu_test {
namespace {

class CpuThreads : public testing::Test {
 protected:
  ~CpuThreads() override { omp_set_num_threads(threads_); }

  Buffers memory;
  support::Random random{2};

 private:
  int threads_ = omp_get_max_threads();
};

TEST_F(CpuThreads, NeitherThreadsNorTilesChangeAnyBit) {
  for (const Types& types : kAllTypes) {
    const Operand x = random_operand(memory, random, types.x, 35, 290);
    const Operand w = random_operand(memory, random, types.w, 330, 290);
    for (const int split_k : {1, 4}) {
      Options options{.precision = types.precision, .config = {.split_k = split_k}};
      omp_set_num_threads(1);
      const std::vector<double> expected = multiply(memory, x, w, options);
      omp_set_num_threads(3);
      EXPECT_EQ(multiply(memory, x, w, options), expected);
      omp_set_num_threads(11);
      options.config = {.tile_m = 16, .tile_k = 64, .split_k = split_k};
      EXPECT_EQ(multiply(memory, x, w, options), expected);
    }
  }
}

TEST_F(CpuThreads, AWorkspaceOutlivesAChangeOfThreadCount) {
  const GemmArgs args{random_operand(memory, random, DType::bf16, 40, 64),
                      random_operand(memory, random, DType::mxfp4, 2600, 64),
                      memory.matrix(DType::f32, 40, 2600)};
  const Options options{.config = {.tile_m = 16, .split_k = 2}};
  omp_set_num_threads(1);
  const std::vector<double> expected = multiply(memory, args.x, args.w, options);
  const Buffer workspace = memory.buffer(workspace_size(args, options));
  omp_set_num_threads(omp_get_num_procs() + 20);
  EXPECT_EQ(workspace_size(args, options), workspace.bytes);
  gemm(args, {nullptr, workspace}, options);
  EXPECT_EQ(support::values(args.out), expected);
}

TEST_F(CpuThreads, TheCallersRoundingModeIsIgnoredAndKept) {
  const Operand x = random_operand(memory, random, DType::f32, 5, 100);
  const Operand w = random_operand(memory, random, DType::f32, 200, 100);
  const std::vector<double> expected = multiply(memory, x, w);
  std::fesetround(FE_UPWARD);
  const std::vector<double> got = multiply(memory, x, w);
  EXPECT_EQ(std::fegetround(), FE_UPWARD);
  std::fesetround(FE_TONEAREST);
  EXPECT_EQ(got, expected);
}

TEST_F(CpuThreads, CallsWorkInsideTheCallersParallelRegion) {
  const Operand x = random_operand(memory, random, DType::bf16, 600, 64);
  const Operand w = random_operand(memory, random, DType::mxfp4, 70, 64);
  const Options options{.precision = Precision::fast, .config = {.split_k = 2}};
  const std::vector<double> expected = multiply(memory, x, w, options);
#pragma omp parallel num_threads(2)
  {
    Buffers own;
    EXPECT_EQ(multiply(own, x, w, options), expected);
  }
}

/// Whether `check` holds in a forked child. One that hangs is ended by its alarm.
bool holds_after_fork(const std::function<bool()>& check) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    _exit(check() ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  return status == 0;
}

TEST_F(CpuThreads, ForkedChildrenRunOnThreadsOfTheirOwn) {
#ifdef __aarch64__
  GTEST_SKIP() << "qemu-user cannot start threads after a fork";
#endif
  const Operand x = random_operand(memory, random, DType::bf16, 3, 64);
  const Operand w = random_operand(memory, random, DType::mxfp4, 300, 64);
  omp_set_num_threads(3);
  const std::vector<double> expected = multiply(memory, x, w);
  const auto is_right_on_threads = [&] {
    return multiply(memory, x, w) == expected &&
           std::distance(std::filesystem::directory_iterator("/proc/self/task"), {}) >= 3;
  };
  EXPECT_TRUE(holds_after_fork(
      [&] { return is_right_on_threads() && holds_after_fork(is_right_on_threads); }));
  EXPECT_TRUE(is_right_on_threads());
}

TEST_F(CpuThreads, TheReferenceRunsInAForkedChild) {
  constexpr std::int64_t kSide = 256;
  const std::vector<float> ones(kSide * kSide, 1);
  const Tensor x(ones.data(), DType::f32, {}, {kSide, kSide});
  const auto is_right = [&] {
    std::vector<float> y(ones.size());
    reference::gemm({x, x, {y.data(), DType::f32, {}, {kSide, kSide}}});
    return y == std::vector<float>(ones.size(), kSide);
  };
  omp_set_num_threads(3);
  EXPECT_TRUE(is_right());
  EXPECT_TRUE(holds_after_fork(is_right));
}

TEST_F(CpuThreads, InfoShowsOpenMpsThreadCount) {
  omp_set_num_threads(5);
  EXPECT_TRUE(backends().front().description.ends_with(", 5 threads"));
}

}  // namespace
}  // namespace nybl::cpu_test
