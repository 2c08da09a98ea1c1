// Chooses the instruction set, once for the process.
#pragma once

#include "cpu/kernels.h"

namespace nybl::cpu {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
  const Bf16Kernels* bf16 = nullptr;
};

/// The one that `NYBL_CPU_ISA` names, else the processor's best. Throws if it cannot run here.
const InstructionSet& instruction_set();

inline const Kernels& kernels() { return *instruction_set().kernels; }
inline const Bf16Kernels& bf16_kernels() { return *instruction_set().bf16; }

}  // namespace nybl::cpu
