// The compiled kernels follow the schedule within their budgets, and breaking it is noticed.

#include <algorithm>

#include "harness.h"

namespace nybl::test {
namespace {

using emulator::Activity;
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

Code::iterator first_mfma(Code& code) { return std::ranges::find_if(code, named("v_mfma")); }

/// The last MFMA of a step.
Code::iterator last_mfma(Code& code) {
  return std::find_if(code.rbegin(), code.rend(), named("v_mfma")).base() - 1;
}

Instruction& before_last_mfma(Code& code, const char* prefix) {
  return *std::find_if(std::reverse_iterator(last_mfma(code)), code.rend(), named(prefix));
}

Instruction& wait_for_copies(Code& code) {
  const auto found = std::find_if(first_mfma(code), last_mfma(code), [](const Instruction& in) {
    return in.modifiers.contains("vmcnt");
  });
  EXPECT_NE(found, last_mfma(code));
  return *found;
}

void replace(Instruction& old, const std::string& text) {
  old = emulator::decode(text, old.address);
}

void drop_barrier_after(Code& code, Code::iterator start) {
  replace(*std::find_if(start, code.end(), named("s_barrier")), "s_nop 0");
}

class Schedule : public Gfx950, public testing::WithParamInterface<GemmKernel> {
 protected:
  static GemmSpec one_tile(Storage storage = Storage::preshuffled) {
    const GemmKernel kernel = GetParam();
    GemmSpec spec = ones(kernel.m, kernel.n, kernel.tile_k() * kernel.split_k * kSteps);
    spec.x = {kernel.x, kernel.x == DType::mxfp4 ? storage : Storage::plain};
    spec.w.storage = storage;
    return spec;
  }

  static testing::AssertionResult multiply(const GemmSpec& spec) {
    return GemmCase(kRocm, spec).gives(spec.k + (spec.bias ? 1 : 0), GetParam().options());
  }

  /// The sum of `count` over a wave's four slots of a step.
  static int in_step(int step, int wave, int Activity::*count) {
    const int first = 1 + 4 * step + wave / 4;
    int sum = 0;
    for (int epoch = first; epoch < first + 4; ++epoch) {
      sum += machine().launches.back().timeline.at(epoch)[wave].*count;
    }
    return sum;
  }

  static void expect_caught(Mutation mutation, const testing::Matcher<std::string>& report) {
    GemmSpec spec = one_tile();
    spec.out_layout.offset = 1;  // For the epilogue that uses LDS.
    GemmCase test(kRocm, spec);
    machine().mutate = [=](emulator::Kernel& kernel) {
      if (kernel.name.starts_with("nybl_gemm")) mutation(kernel.instructions);
    };
    for (const WaveOrder order : {WaveOrder::ascending, WaveOrder::descending}) {
      machine().order = order;
      EXPECT_THAT(test.gives(spec.k, GetParam().options()).message(), report);
    }
  }
};

/// Where waves split K they have a buffer each, and the loop's barriers guard nothing.
class SharedBuffers : public Schedule {};
class Fp4Schedule : public Schedule {};

INSTANTIATE_TEST_SUITE_P(Gfx950, Schedule, testing::ValuesIn(kernels()),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Gfx950, SharedBuffers,
                         testing::ValuesIn(kernels([](auto& each) { return each.split_k == 1; })),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Gfx950, Fp4Schedule, testing::ValuesIn(kernels([](auto& each) {
                           return each.x == DType::mxfp4;
                         })),
                         testing::PrintToStringParamName());

TEST_P(Schedule, OneHalfMultipliesWhileTheOtherLoads) {
  ASSERT_TRUE(multiply(one_tile()));
  const emulator::Timeline& timeline = machine().launches.back().timeline;
  for (int wave = 0; wave < 8; ++wave) {
    // L: uses LDS. M: multiplies. C: multiplies while its copies are in flight.
    std::string seen;
    for (int epoch = 0; epoch < 4 * kSteps + 2; ++epoch) {
      const Activity& did = timeline.at(epoch)[wave];
      if (did.used_lds) seen += 'L';
      if (did.mfmas > 0) seen += did.multiplied_under_copy ? 'C' : 'M';
      if (!did.used_lds && did.mfmas == 0) seen += '-';
    }
    const std::string steps = "LCLCLCLCLCLCLCLC";  // No wait drains the copies.
    EXPECT_EQ(seen, wave < 4 ? "L" + steps + "-" : "L-" + steps) << "wave " << wave;
  }
}

TEST_P(Schedule, TheLoopHasNoBankConflict) {
  for (const Storage storage : {Storage::plain, Storage::preshuffled}) {
    ASSERT_TRUE(multiply(one_tile(storage)));
    for (int wave = 0; wave < 8; ++wave) {
      for (int step = 0; step < kSteps; ++step) {
        EXPECT_EQ(in_step(step, wave, &Activity::bank_conflicts), 0);
      }
    }
  }
}

// The first step has the loop's set-up in it, and the last two the end of K.
TEST_P(Fp4Schedule, AStepIsShort) {
  const GemmKernel kernel = GetParam();
  const int mfmas = kernel.m * kernel.n * kernel.split_k / 1024;
  ASSERT_TRUE(multiply(one_tile()));
  for (int wave = 0; wave < 8; ++wave) {
    EXPECT_EQ(in_step(1, wave, &Activity::mfmas), mfmas);
    EXPECT_LE(in_step(1, wave, &Activity::instructions), 170 - 64 + mfmas);
    EXPECT_LE(in_step(1, wave, &Activity::vector_alu), 8);
  }
}

TEST_P(SharedBuffers, AnInnerTileHasAStraightEpilogueOfWideStores) {
  for (const auto& [out, bytes] : {std::pair{DType::bf16, 2}, {DType::f32, 4}}) {
    GemmSpec spec = one_tile();
    spec.k = 64;
    spec.out = out;
    spec.bias = DType::bf16;
    ASSERT_TRUE(multiply(spec));
    const emulator::Timeline& timeline = machine().launches.back().timeline;
    ASSERT_EQ(timeline.size(), 7);  // No barrier follows those of the one step.
    for (const Activity& epilogue : timeline.back()) {
      EXPECT_LE(epilogue.instructions, 700);
      EXPECT_LE(epilogue.branches, 16);  // They choose the path and the types, once.
      EXPECT_EQ(epilogue.stored_bytes, spec.m * spec.n * bytes / 512);
      EXPECT_EQ(epilogue.stored_bytes, 16 * epilogue.stores);
    }
  }
}

TEST_P(Schedule, DroppedWaitForCopiesIsCaught) {
  expect_caught([](Code& code) { wait_for_copies(code).modifiers.erase("vmcnt"); },
                HasSubstr("LDS hazard"));
}

TEST_P(Schedule, OneMoreCopyInFlightIsCaught) {
  expect_caught([](Code& code) { ++wait_for_copies(code).modifiers.at("vmcnt"); },
                HasSubstr("LDS hazard"));
}

TEST_P(Schedule, DroppedWaitForReadsIsCaught) {
  expect_caught(
      [](Code& code) {
        std::for_each(first_mfma(code), last_mfma(code),
                      [](Instruction& in) { in.modifiers.erase("lgkmcnt"); });
      },
      HasSubstr("is used before the wait for its load"));
}

// Now the leaders read what the trailers still copy, and copy over what they still read.
TEST_P(SharedBuffers, DroppedSecondBarrierIsCaught) {
  expect_caught([](Code& code) { drop_barrier_after(code, last_mfma(code)); },
                ContainsRegex("LDS hazard.*wave [4-7]'s .* not ordered with wave [0-3]'s"));
}

// Now the leaders copy over weights that the trailers still read.
TEST_P(SharedBuffers, DroppedBarrierBeforeTheCopiesOfWIsCaught) {
  expect_caught([](Code& code) { drop_barrier_after(code, first_mfma(code)); },
                testing::AllOf(ContainsRegex("LDS hazard.*wave [4-7]'s ds_read"),
                               ContainsRegex("LDS hazard.*wave [0-3]'s buffer_load")));
}

// Both barriers are there, but only one of them comes after the wait.
TEST_P(SharedBuffers, WaitBetweenTheTwoBarriersIsCaught) {
  expect_caught(
      [](Code& code) {
        const auto count = wait_for_copies(code).modifiers.extract("vmcnt");
        replace(before_last_mfma(code, "s_setprio"),
                "s_waitcnt vmcnt(" + std::to_string(count.mapped()) + ")");
      },
      ContainsRegex("LDS hazard.*wave [4-7]'s buffer_load.*wave [0-3]'s ds_read"));
}

TEST_P(Schedule, DroppedBarrierInTheEpilogueIsCaught) {
  expect_caught(
      [](Code& code) { drop_barrier_after(code, std::ranges::find_if(code, named("ds_write"))); },
      HasSubstr("LDS hazard"));
}

}  // namespace
}  // namespace nybl::test
