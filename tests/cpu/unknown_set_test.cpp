// CTest runs this with NYBL_CPU_ISA=mmx.
#include <gtest/gtest.h>

#include <string>

#include "fixture.h"

namespace nybl::cpu_test {
namespace {

TEST(CpuUnknownSet, IsAnErrorThatListsTheKnownOnes) {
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

}  // namespace
}  // namespace nybl::cpu_test
