// The emulator's checks can fail: each is shown a few instructions that break its rule.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <sstream>

#include "emulator/workgroup.h"

namespace nybl::emulator {
namespace {

using testing::HasSubstr;

/// Runs `program`, whose instructions end in semicolons, on two waves. s[0:1] points to 128
/// readable words, which s[4:7] describes as a buffer. v1 is 4 × the thread, v2 the same for the
/// other wave's thread, and M0 is v1 of the wave's first lane.
Timeline run_program(const std::string& program, WaveOrder order = WaveOrder::ascending) {
  std::istringstream text(
      "s_mov_b64 s[4:5], s[0:1]; s_mov_b32 s6, 512; s_mov_b32 s7, 0x20000;"
      "v_lshlrev_b32 v1, 2, v0; v_xor_b32 v2, 256, v1; v_readfirstlane_b32 m0, v1;" +
      program + "s_endpgm");
  Kernel kernel;
  kernel.descriptor = {{"group_segment_fixed_size", 512},
                       {"next_free_vgpr", 8},
                       {"user_sgpr_kernarg_segment_ptr", 1}};
  for (std::string line; std::getline(text, line, ';');) {
    kernel.instructions.push_back(decode(line, 4 * kernel.instructions.size()));
  }

  const std::array<std::uint32_t, 128> words{};
  Memory memory;
  memory.map(words.data(), sizeof words, false);
  return run(kernel, {.waves = 2, .arguments = words.data(), .order = order}, memory);
}

/// Its fault, which must be of one kind in both orders of the waves.
std::string outcome(const std::string& program) {
  const auto attempt = [&](WaveOrder order) -> std::string {
    try {
      run_program(program, order);
      return "fine";
    } catch (const Fault& fault) {
      return fault.what();
    }
  };
  std::string result = attempt(WaveOrder::ascending);
  EXPECT_EQ(attempt(WaveOrder::descending).substr(0, 10), result.substr(0, 10));
  return result;
}

const std::string kCopy = "buffer_load_dword v1, s[4:7], 0 offen lds;";
const std::string kLanded = "s_waitcnt vmcnt(0);";
const std::string kReadOwn = "ds_read_b32 v3, v1;";
const std::string kReadOthers = "ds_read_b32 v3, v2;";
const std::string kReadDone = "s_waitcnt lgkmcnt(0);";
const std::string kBarrier = "s_barrier;";
const std::string kFilled = kCopy + kLanded + kBarrier;

TEST(Emulator, StopsAtWhatItDoesNotKnow) {
  EXPECT_THAT(outcome("v_sin_f32 v1, v1;"), HasSubstr("unknown instruction"));
  EXPECT_THAT(outcome("v_add_u32 v1, v1, v1 clamp;"), HasSubstr("unknown instruction"));
  EXPECT_THAT(outcome("v_mul_f32 v1, -v1, v1;"), HasSubstr("unknown instruction"));
  EXPECT_THAT(outcome("v_mov_b32 v8, 0;"), HasSubstr("no such register"));
}

TEST(Emulator, HoldsALoadBackUntilItsWait) {
  const std::string loads =
      "v_mov_b64 v[2:3], s[0:1]; global_load_dword v4, v[2:3], off; global_load_dword v5, v[2:3], "
      "off;"
      "s_waitcnt vmcnt(1);";
  EXPECT_EQ(outcome(loads + "v_mov_b32 v6, v4;"), "fine");
  EXPECT_THAT(outcome(loads + "v_mov_b32 v6, v5;"), HasSubstr("v5 is used before"));
  EXPECT_THAT(outcome(loads + "v_mov_b32 v5, 0;"), HasSubstr("v5 is used before"));
}

TEST(Emulator, ScalarLoadsEndInAnyOrder) {
  const std::string loads = "s_load_dword s8, s[0:1], 0; s_load_dword s9, s[0:1], 4;";
  EXPECT_EQ(outcome(loads + "s_waitcnt lgkmcnt(0); s_mov_b32 s10, s8;"), "fine");
  EXPECT_THAT(outcome(loads + "s_waitcnt lgkmcnt(1); s_mov_b32 s10, s8;"),
              HasSubstr("s8 is used before"));
}

TEST(Emulator, ChecksBounds) {
  EXPECT_EQ(outcome("s_load_dword s8, s[0:1], 508;"), "fine");
  EXPECT_THAT(outcome("s_load_dwordx2 s[8:9], s[0:1], 508;"), HasSubstr("out-of-bounds read"));
  EXPECT_THAT(outcome("s_load_dword s8, s[0:1], 2;"), HasSubstr("misaligned read"));
  EXPECT_THAT(outcome("v_mov_b64 v[2:3], s[0:1]; global_store_byte v[2:3], v0, off;"),
              HasSubstr("forbidden write"));
  EXPECT_THAT(outcome("s_mov_b32 m0, 260;" + kCopy), HasSubstr("out-of-bounds or misaligned LDS"));
}

TEST(Emulator, AReadNeedsTheWritersWaitAndThenABarrier) {
  EXPECT_EQ(outcome(kFilled + kReadOthers), "fine");
  EXPECT_EQ(outcome(kCopy + kLanded + kReadOwn), "fine");
  EXPECT_THAT(outcome(kReadOwn), HasSubstr("follows no write"));
  EXPECT_THAT(outcome(kCopy + kReadOwn), HasSubstr("LDS hazard"));
  EXPECT_THAT(outcome(kCopy + kBarrier + kLanded + kReadOthers), HasSubstr("LDS hazard"));
  EXPECT_THAT(outcome(kFilled + kCopy + kLanded + kReadOthers + kReadDone),
              HasSubstr("LDS hazard"));
}

TEST(Emulator, AWriteNeedsTheReadersWaitAndThenABarrier) {
  const std::string overwrite = kCopy + kLanded;
  EXPECT_EQ(outcome(kFilled + kReadOthers + kReadDone + kBarrier + overwrite), "fine");
  EXPECT_THAT(outcome(kFilled + kReadOthers + kBarrier + kReadDone + overwrite),
              HasSubstr("LDS hazard"));
  EXPECT_THAT(outcome(kFilled + kReadOwn + overwrite), HasSubstr("LDS hazard"));
  EXPECT_THAT(outcome("s_mov_b32 m0, 0;" + overwrite), HasSubstr("LDS hazard"));
}

TEST(Emulator, CountsWhatAWaveDoes) {
  const Activity did =
      run_program(kFilled +
                  "v_and_b32 v2, 63, v0; v_lshlrev_b32 v2, 3, v2; ds_read_b32 v3, v2;"
                  "s_branch 1; s_nop 0;")[1][0];
  EXPECT_EQ(did.instructions, 5);  // With s_endpgm.
  EXPECT_EQ(did.vector_alu, 2);
  EXPECT_EQ(did.branches, 1);
  EXPECT_EQ(did.bank_conflicts, 1);
}

TEST(Emulator, CountsBankConflicts) {
  const auto conflicts = [](int bytes, auto address_of) {
    Lanes<std::uint32_t> addresses;
    for (int lane = 0; lane < kLanes; ++lane) addresses[lane] = address_of(lane);
    return bank_conflicts(addresses, ~std::uint64_t{0}, bytes);
  };
  EXPECT_EQ(conflicts(4, [](int lane) { return 4 * lane; }), 0);
  EXPECT_EQ(conflicts(4, [](int) { return 256; }), 0);
  EXPECT_EQ(conflicts(4, [](int lane) { return 8 * lane; }), 1);
  EXPECT_EQ(conflicts(16, [](int lane) { return 16 * lane; }), 0);
  // A fragment of 128-byte rows with no swizzle: four lanes of each of the four phases collide.
  EXPECT_EQ(conflicts(16, [](int lane) { return lane % 16 * 128 + lane / 16 * 16; }), 4 * 3);
}

TEST(Emulator, WavesMustEndTogetherAndAtRest) {
  EXPECT_THAT(outcome(kCopy), HasSubstr("copy to LDS in flight"));
  EXPECT_THAT(outcome("s_cmp_eq_u32 m0, 0; s_cbranch_scc1 1; s_barrier;"),
              HasSubstr("different numbers of barriers"));
}

}  // namespace
}  // namespace nybl::emulator
