// A stand-in for libamdhip64 that runs kernels on the emulator, to the end, as they are launched.
// A `Fault` fails the launch, and becomes the text of that error.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "emulator/workgroup.h"

namespace nybl::hip_double {

struct Launch {
  std::string kernel;
  int device = 0;
  const void* stream = nullptr;
  std::int64_t workgroups = 0;
  emulator::Timeline timeline;  ///< Of its last workgroup.
};

/// Tests change and read this between calls.
struct Machine {
  std::vector<std::string> architectures{"gfx950"};
  emulator::Memory memory;
  emulator::WaveOrder order = emulator::WaveOrder::ascending;
  /// Edits a copy of each kernel before it runs.
  std::function<void(emulator::Kernel&)> mutate;
  std::vector<Launch> launches;
  int synchronizations = 0;
  int allocations = 0;
};

Machine& machine();

}  // namespace nybl::hip_double
