// The set is chosen once, so CTest gives each of these a process, the first with NYBL_CPU_ISA=mmx.
#include <gtest/gtest.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <string>

#include "fixture.h"

namespace nybl::cpu_test {
namespace {

TEST(CpuSelect, AnUnknownSetIsAnErrorThatListsTheKnownOnes) {
  if (!backends().front().devices.empty()) GTEST_SKIP() << "NYBL_CPU_ISA is valid";
  Buffers memory;
  const Tensor x = memory.matrix(DType::f32, 1, 1);
  try {
    multiply(memory, x, x);
    FAIL() << "no error";
  } catch (const Error& error) {
    EXPECT_NE(std::string(error.what()).find("portable), got \"mmx\""), std::string::npos)
        << error.what();
  }
}

#ifdef __x86_64__
TEST(CpuSelect, WhereLinuxRefusesAmxAnotherSetRuns) {
  static char too_small_for_tiles[8192];
  const stack_t stack{too_small_for_tiles, 0, sizeof too_small_for_tiles};
  if (sigaltstack(&stack, nullptr) != 0 || syscall(SYS_arch_prctl, 0x1023, 18) == 0) {
    GTEST_SKIP() << "this system grants AMX all the same";
  }
  EXPECT_FALSE(backends().front().description.starts_with("amx"));
  Buffers memory;
  const MutableTensor x = memory.matrix(DType::bf16, 1, 64);
  fill(x, [](auto, auto) { return 2; });
  EXPECT_EQ(multiply(memory, Tensor(x), Tensor(x)), std::vector{256.0});
}
#endif

}  // namespace
}  // namespace nybl::cpu_test
