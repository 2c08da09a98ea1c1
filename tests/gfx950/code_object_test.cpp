// What the compiler reports about the kernels.

#include "emulator/code_object.h"

#include <gtest/gtest.h>

#include <fstream>
#include <set>
#include <sstream>

#include "gfx950/tiles.h"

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
    EXPECT_EQ(kernel.descriptor.at("float_denorm_mode_32"),
              3);  // Kept, as the emulator keeps them.
    EXPECT_EQ(kernel.descriptor.at("float_denorm_mode_16_64"), 3);
    EXPECT_EQ(kernel.parameters, 1);
    EXPECT_EQ(kernel.metadata.at("size"), parameter_bytes);
    // Also on paths that no test takes.
    for (const auto& in : kernel.instructions) EXPECT_NE(in.semantics, nullptr) << in.text;
  }
}

TEST(CodeObject, Gemm) { expect_sound("gemm.hsaco", 25, sizeof(GemmArguments)); }
TEST(CodeObject, Reduce) { expect_sound("reduce.hsaco", 1, sizeof(ReduceArguments)); }
TEST(CodeObject, Relayout) { expect_sound("relayout.hsaco", 1, sizeof(RelayoutArguments)); }
TEST(CodeObject, Convert) { expect_sound("convert.hsaco", 2, sizeof(ConvertArguments)); }

TEST(WaveGrid, NeverHasMoreThanTwoWavesAlongASideOf32) {
  EXPECT_EQ(wave_grid(256, 256, false).m, 4);
  EXPECT_EQ(wave_grid(256, 256, false).n, 2);
  EXPECT_EQ(wave_grid(32, 256, false).m, 2);
  EXPECT_EQ(wave_grid(32, 256, false).n, 4);
  EXPECT_FALSE(fits_waves(32, 32, false));
}

// An XCD gets every eighth workgroup, and its 32 compute units hold one 256 × 256 tile each.
TEST(TileOrder, AnXcdHasAtMost12OperandPanelsAtATime) {
  constexpr unsigned kSide = 8192 / 256;
  for (unsigned first = 0; first < kSide * kSide; first += 8 * 32) {
    for (unsigned xcd = 0; xcd < 8; ++xcd) {
      std::set<unsigned> rows;
      std::set<unsigned> cols;
      for (unsigned unit = 0; unit < 32; ++unit) {
        const Position tile = tile_of(first + 8 * unit + xcd, kSide, kSide);
        rows.insert(tile.row);
        cols.insert(tile.col);
      }
      EXPECT_LE(rows.size() + cols.size(), 12);
    }
  }
}

TEST(TileOrder, EveryTileIsTakenOnce) {
  for (unsigned rows = 1; rows < 20; ++rows) {
    for (unsigned cols = 1; cols < 20; ++cols) {
      std::set<unsigned> taken;
      for (unsigned workgroup = 0; workgroup < rows * cols; ++workgroup) {
        const Position tile = tile_of(workgroup, rows, cols);
        if (tile.row < rows && tile.col < cols) taken.insert(tile.row * cols + tile.col);
      }
      EXPECT_EQ(taken.size(), rows * cols);
    }
  }
}

}  // namespace
}  // namespace nybl::gfx950
