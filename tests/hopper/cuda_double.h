// A stand-in for the CUDA runtime and driver, whose functions it replaces in a program that links
// it. It runs nothing: it refuses what CUDA forbids, and notes the rest.
#pragma once

#include <set>
#include <vector>

namespace nybl::cuda_double {

/// Devices 0 to `kHoppers` − 1 are H100s, and the last one is older.
inline constexpr int kHoppers = 4;

/// A context, and also what a stream's handle points to.
struct Context {
  int device = 0;
  std::vector<int> green_sms{};  ///< In each GPC, if it has only a part of its device.
};

struct Launch {
  const void* kernel = nullptr;
  unsigned blocks = 0;
  unsigned cluster = 1;
  int shared_bytes = 0;
  const Context* context = nullptr;
  const void* stream = nullptr;
};

/// Tests change and read this between calls.
struct Machine {
  int driver_version = 99'000;
  std::vector<const Context*> context_stack;
  std::set<int> opened_devices;  ///< Those whose primary context was made.
  bool fails_launches = false;
  std::vector<Launch> launches;
};

Machine& machine();

}  // namespace nybl::cuda_double
