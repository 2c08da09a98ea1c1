// The kernels in an .hsaco image, as LLVM's tools read them.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "emulator/instruction.h"

namespace nybl::emulator {

struct Kernel {
  std::string name;
  std::vector<Instruction> instructions;
  /// The descriptor that the hardware reads, without `.amdhsa_`.
  std::map<std::string, std::int64_t> descriptor;
  /// The numbers in the metadata that HIP reads, without the dot.
  std::map<std::string, std::int64_t> metadata;
  int parameters = 0;
};

std::map<std::string, Kernel> read_code_object(const void* image);

}  // namespace nybl::emulator
