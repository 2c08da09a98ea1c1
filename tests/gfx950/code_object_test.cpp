// What the compiler reports about the kernels.

#include "emulator/code_object.h"

#include <gtest/gtest.h>

#include <fstream>
#include <sstream>

#include "gfx950/arguments.h"

namespace nybl::gfx950 {
namespace {

void expect_sound(const std::string& file, std::size_t kernels, std::size_t parameter_bytes) {
  std::ostringstream image;
  image << std::ifstream(NYBL_HSACO_DIR "/" + file, std::ios::binary).rdbuf();
  ASSERT_FALSE(image.str().empty());
  const auto found = emulator::read_code_object(image.str().data());
  EXPECT_EQ(found.size(), kernels);
  for (const auto& [name, kernel] : found) {
    SCOPED_TRACE(name);
    EXPECT_EQ(kernel.metadata.at("vgpr_spill_count"), 0);
    EXPECT_EQ(kernel.metadata.at("sgpr_spill_count"), 0);
    EXPECT_EQ(kernel.metadata.at("private_segment_fixed_size"), 0);
    EXPECT_LE(kernel.metadata.at("group_segment_fixed_size"), 160 * 1024);
    EXPECT_LE(kernel.metadata.at("vgpr_count"), 256);  // Two waves share a SIMD's 512.
    EXPECT_EQ(kernel.parameters, 1);
    EXPECT_EQ(kernel.metadata.at("size"), parameter_bytes);
    // Also on paths that no test takes.
    for (const auto& in : kernel.instructions) EXPECT_NE(in.semantics, nullptr) << in.text;
  }
}

TEST(CodeObject, Gemm) { expect_sound("gemm.hsaco", 11, sizeof(GemmArguments)); }
TEST(CodeObject, Reduce) { expect_sound("reduce.hsaco", 1, sizeof(ReduceArguments)); }
TEST(CodeObject, Relayout) { expect_sound("relayout.hsaco", 1, sizeof(RelayoutArguments)); }

TEST(WaveGrid, NeverHasMoreThanTwoWavesAlongASideOf32) {
  EXPECT_EQ(wave_grid(256).m, 4);
  EXPECT_EQ(wave_grid(256).n, 2);
  EXPECT_EQ(wave_grid(32).m, 2);
  EXPECT_EQ(wave_grid(32).n, 4);
  EXPECT_FALSE(fits_waves(32, 32));
}

}  // namespace
}  // namespace nybl::gfx950
