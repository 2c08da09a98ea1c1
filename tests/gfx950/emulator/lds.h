// A workgroup's LDS, which knows who last touched each 4-byte word, and when.
//
// An access lasts from its issue until the `s_waitcnt` that covers it. An epoch is the time between
// two barriers. Accesses by different waves are ordered only if one ended in an earlier epoch than
// the other began in. That does not depend on the order in which waves run within an epoch, so
// whichever of an unordered pair comes second is reported.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>
#include <string>
#include <vector>

#include "emulator/instruction.h"

namespace nybl::emulator {

inline constexpr int kMaxWaves = 8;
inline constexpr int kWordBytes = 4;

/// The extra cycles that a read of 4 or 16 bytes a lane takes, from these addresses.
int bank_conflicts(std::span<const std::uint32_t, 64> addresses, std::uint64_t active, int bytes);

class Lds {
 public:
  enum class Kind : std::uint8_t { read, write, copy };
  using AccessId = std::uint32_t;

  explicit Lds(std::size_t bytes) : data_(bytes), history_(bytes / kWordBytes) {}

  void pass_barrier() { ++epoch_; }

  AccessId begin(Kind kind, int wave, const Instruction& instruction);
  /// Adds bytes to an access, and throws a `Fault` if that makes a hazard.
  std::byte* touch(AccessId id, std::uint64_t offset, std::size_t bytes);
  void end(AccessId id) { accesses_[id].ended = epoch_; }

 private:
  static constexpr int kInFlight = std::numeric_limits<int>::max();
  static constexpr AccessId kNone = 0;

  struct Access {
    Kind kind;
    int wave;
    int began;
    int ended;
    const Instruction* instruction;
  };

  /// A wave's reads end in order, so its last one stands for all.
  struct History {
    AccessId writer = kNone;
    std::array<AccessId, kMaxWaves> readers{};
  };

  void expect_ordered(AccessId earlier, const Access& later, std::uint64_t offset) const;
  static std::string describe(const Access& access);

  int epoch_ = 0;
  std::vector<std::byte> data_;
  std::vector<History> history_;
  std::vector<Access> accesses_ = std::vector<Access>(1);  // The first is kNone.
};

}  // namespace nybl::emulator
