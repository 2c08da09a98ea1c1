#include "emulator/workgroup.h"

#include <algorithm>
#include <deque>
#include <utility>

namespace nybl::emulator {
namespace {

/// The descriptor tells the hardware which registers to fill before the first instruction.
void start(Wave& wave, const Kernel& kernel, const Workgroup& group) {
  const auto& wants = kernel.descriptor;
  for (const char* field :
       {"user_sgpr_dispatch_ptr", "user_sgpr_queue_ptr", "user_sgpr_dispatch_id",
        "user_sgpr_private_segment_size", "enable_private_segment", "system_sgpr_workgroup_id_z",
        "system_sgpr_workgroup_info"}) {
    if (wants.contains(field) && wants.at(field) != 0) throw Fault(std::string("unknown ") + field);
  }
  int next = 0;
  const auto fill = [&](const char* field, int count, std::uint64_t value) {
    if (!wants.contains(field) || wants.at(field) == 0) return;
    wave.set({Operand::Kind::scalar, std::exchange(next, next + count), count}, value);
  };
  fill("user_sgpr_kernarg_segment_ptr", 2, reinterpret_cast<std::uintptr_t>(group.arguments));
  fill("system_sgpr_workgroup_id_x", 1, group.x);
  fill("system_sgpr_workgroup_id_y", 1, group.y);

  wave.set(kExec, ~std::uint64_t{0});
  Lanes<std::uint64_t> threads;
  for (int lane = 0; lane < kLanes; ++lane) threads[lane] = wave.index * kLanes + lane;
  wave.set({Operand::Kind::vector, 0, 1}, threads);
}

void count(std::string_view mnemonic, Activity& activity) {
  ++activity.instructions;
  if (mnemonic.starts_with("v_"))
    ++(mnemonic.starts_with("v_mfma") ? activity.mfmas : activity.vector_alu);
  if (mnemonic == "s_branch" || mnemonic.starts_with("s_cbranch")) ++activity.branches;
}

void step(Wave& wave, const Instruction& instruction, const std::vector<Instruction>& code) {
  if (instruction.semantics == nullptr) throw Fault("unknown instruction");
  instruction.semantics(wave, instruction);
  count(instruction.mnemonic, wave.activity);
  if (const std::uint64_t target = std::exchange(wave.target, 0)) {
    const auto found = std::ranges::lower_bound(code, target, {}, &Instruction::address);
    if (found == code.end() || found->address != target) throw Fault("no instruction to jump to");
    wave.next = found - code.begin();
  }
}

void run_to_barrier(Wave& wave, const Kernel& kernel) {
  for (wave.state = Wave::State::running; wave.state == Wave::State::running;) {
    if (wave.next >= kernel.instructions.size()) throw Fault("the kernel has no end");
    const Instruction& instruction = kernel.instructions[wave.next++];
    try {
      step(wave, instruction, kernel.instructions);
    } catch (const Fault& fault) {
      throw Fault(std::string(fault.what()) + ", in wave " + std::to_string(wave.index) + " at `" +
                  instruction.text + "`");
    }
  }
}

}  // namespace

Timeline run(const Kernel& kernel, const Workgroup& group, const Memory& memory) {
  Lds lds(kernel.descriptor.at("group_segment_fixed_size"));
  std::deque<Wave> waves;
  for (int i = 0; i < group.waves; ++i) {
    const int index = group.order == WaveOrder::ascending ? i : group.waves - 1 - i;
    start(waves.emplace_back(index, kernel.descriptor.at("next_free_vgpr"), memory, lds), kernel,
          group);
  }

  for (Timeline timeline;; lds.pass_barrier()) {
    timeline.emplace_back();
    for (Wave& wave : waves) {
      run_to_barrier(wave, kernel);
      timeline.back().at(wave.index) = std::exchange(wave.activity, {});
    }
    const auto ended = std::ranges::count(waves, Wave::State::ended, &Wave::state);
    if (ended == group.waves) return timeline;
    // The hardware would go on, but in these kernels it could only be a mistake.
    if (ended != 0) throw Fault("the waves pass different numbers of barriers");
  }
}

}  // namespace nybl::emulator
