// Runs one workgroup: each wave in turn, from one barrier to the next.
#pragma once

#include <cstdint>
#include <vector>

#include "emulator/code_object.h"
#include "emulator/wave.h"

namespace nybl::emulator {

enum class WaveOrder : std::uint8_t { ascending, descending };

struct Workgroup {
  std::uint32_t x = 0;
  std::uint32_t y = 0;
  int waves = kMaxWaves;
  const void* arguments = nullptr;  ///< In `memory`.
  WaveOrder order = WaveOrder::ascending;
};

/// By epoch, then by wave.
using Timeline = std::vector<std::array<Activity, kMaxWaves>>;

Timeline run(const Kernel& kernel, const Workgroup& group, const Memory& memory);

}  // namespace nybl::emulator
