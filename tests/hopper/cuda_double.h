// A stand-in for the CUDA runtime, whose functions it replaces in a program that links it. It runs
// nothing: it refuses what CUDA forbids, and notes the rest.
#pragma once

#include <vector>

namespace nybl::cuda_double {

/// Devices 0 to `kHoppers` − 1 are H100s, and the last one is older.
inline constexpr int kHoppers = 4;

struct Launch {
  const void* kernel = nullptr;
  unsigned blocks = 0;
  unsigned cluster = 1;
  int shared_bytes = 0;
  int device = 0;
  const void* stream = nullptr;
};

/// Tests change and read this between calls.
struct Machine {
  int current_device = 0;
  bool fails_launches = false;
  std::vector<Launch> launches;
};

Machine& machine();

}  // namespace nybl::cuda_double
