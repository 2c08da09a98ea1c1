// The compiled kernels follow the schedule, and breaking it is noticed.

#include <algorithm>

#include "harness.h"

namespace nybl::test {
namespace {

using emulator::Instruction;
using emulator::WaveOrder;
using testing::ContainsRegex;
using testing::HasSubstr;
using Code = std::vector<Instruction>;
using Mutation = void (*)(Code&);

constexpr int kSteps = 4;

auto named(const char* prefix) {
  return [=](const Instruction& in) { return in.mnemonic.starts_with(prefix); };
}

/// The last MFMA of a step.
Code::iterator last_mfma(Code& code) {
  return std::find_if(code.rbegin(), code.rend(), named("v_mfma")).base() - 1;
}

Instruction& before_last_mfma(Code& code, const char* prefix) {
  return *std::find_if(std::reverse_iterator(last_mfma(code)), code.rend(), named(prefix));
}

void replace(Instruction& old, const char* text) { old = emulator::decode(text, old.address); }
void drop(Instruction& old) { replace(old, "s_nop 0"); }

class Schedule : public Gfx950, public testing::WithParamInterface<Config> {
 protected:
  static testing::AssertionResult multiply_one_tile() {
    Config config = GetParam();
    config.split_k = 1;
    GemmSpec spec = ones(*config.tile_m, *config.tile_n, 256 * kSteps);
    spec.x.storage = spec.w.storage = Storage::preshuffled;
    return GemmCase(kRocm, spec).gives(256 * kSteps, {.config = config});
  }

  static void expect_caught(Mutation mutation, const testing::Matcher<std::string>& report) {
    machine().mutate = [=](emulator::Kernel& kernel) {
      if (kernel.name.starts_with("nybl_gemm")) mutation(kernel.instructions);
    };
    for (const WaveOrder order : {WaveOrder::ascending, WaveOrder::descending}) {
      machine().order = order;
      EXPECT_THAT(multiply_one_tile().message(), report);
    }
  }
};

INSTANTIATE_TEST_SUITE_P(Gfx950, Schedule, testing::ValuesIn(tiles()), tile_name);

TEST_P(Schedule, OneHalfMultipliesWhileTheOtherLoads) {
  ASSERT_TRUE(multiply_one_tile());
  const emulator::Timeline& timeline = machine().launches.back().timeline;
  for (int wave = 0; wave < 8; ++wave) {
    // L: uses LDS. M: multiplies. C: multiplies while its copies are in flight.
    std::string seen;
    for (int epoch = 0; epoch < 4 * kSteps + 2; ++epoch) {
      const emulator::Activity& did = timeline.at(epoch)[wave];
      if (did.used_lds) seen += 'L';
      if (did.multiplied) seen += did.multiplied_under_copy ? 'C' : 'M';
      if (!did.used_lds && !did.multiplied) seen += '-';
    }
    const std::string steps = "LCLMLCLMLCLMLMLM";  // The last step has nothing left to copy.
    EXPECT_EQ(seen, wave < 4 ? "L" + steps + "-" : "L-" + steps) << "wave " << wave;
  }
}

TEST_P(Schedule, DroppedWaitForCopiesIsCaught) {
  expect_caught(
      [](Code& code) {
        EXPECT_EQ(before_last_mfma(code, "s_waitcnt").modifiers.erase("vmcnt"), 1);
      },
      HasSubstr("LDS hazard"));
}

TEST_P(Schedule, DroppedWaitForReadsIsCaught) {
  expect_caught(
      [](Code& code) {
        EXPECT_EQ(before_last_mfma(code, "s_waitcnt").modifiers.erase("lgkmcnt"), 1);
      },
      HasSubstr("is used before the wait for its load"));
}

// Now the leaders read what the trailers still copy, and copy over what they still read.
TEST_P(Schedule, DroppedSecondBarrierIsCaught) {
  expect_caught(
      [](Code& code) { drop(*std::find_if(last_mfma(code), code.end(), named("s_barrier"))); },
      ContainsRegex("LDS hazard.*wave [4-7]'s .* not ordered with wave [0-3]'s"));
}

// Both barriers are there, but only one of them comes after the wait.
TEST_P(Schedule, WaitBetweenTheTwoBarriersIsCaught) {
  expect_caught(
      [](Code& code) {
        before_last_mfma(code, "s_waitcnt").modifiers.erase("vmcnt");
        replace(before_last_mfma(code, "s_setprio"), "s_waitcnt vmcnt(0)");
      },
      ContainsRegex("LDS hazard.*wave [4-7]'s buffer_load.*wave [0-3]'s ds_read"));
}

TEST_P(Schedule, DroppedBarrierInTheEpilogueIsCaught) {
  expect_caught(
      [](Code& code) {
        drop(*std::find_if(std::ranges::find_if(code, named("ds_write")), code.end(),
                           named("s_barrier")));
      },
      HasSubstr("LDS hazard"));
}

}  // namespace
}  // namespace nybl::test
