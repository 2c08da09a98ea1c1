// One wave's registers, and the loads that it has in flight.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <functional>

#include "emulator/instruction.h"
#include "emulator/lds.h"
#include "emulator/memory.h"

namespace nybl::emulator {

inline constexpr int kLanes = 64;

template <class T>
using Lanes = std::array<T, kLanes>;

inline std::uint32_t reverse_bits(std::uint32_t value) {
  std::uint32_t result = 0;
  for (int bit = 0; bit < 32; ++bit) result |= (value >> bit & 1) << (31 - bit);
  return result;
}

/// `width` bits from `offset` on, whose top one is the sign if `T` has one.
template <class T>
T bit_field(T value, int offset, int width) {
  if (width == 0) return 0;
  const int unused = width < 32 ? 32 - width : 0;
  return static_cast<T>(static_cast<std::uint32_t>(value >> offset) << unused) >> unused;
}

/// Accesses end in order within a queue, except in the scalar one.
enum class Queue : std::uint8_t { vector_memory, lds, scalar_memory };

/// What a wave did between two barriers.
struct Activity {
  int instructions = 0;
  int mfmas = 0;
  int vector_alu = 0;  ///< Other than MFMAs.
  int branches = 0;    ///< Taken or not.
  int bank_conflicts = 0;
  int stores = 0;
  int stored_bytes = 0;                ///< By each lane.
  bool multiplied_under_copy = false;  ///< While a copy of its own was in flight.
  bool used_lds = false;
};

class Wave {
 public:
  enum class State : std::uint8_t { running, at_barrier, ended };

  Wave(int number, int vector_registers, const Memory& global, Lds& shared);

  // A register that a load has yet to fill is a `Fault` to read or to write.
  std::uint32_t scalar(const Operand& operand, int word = 0) const;
  std::uint64_t scalar64(const Operand& operand) const;
  Lanes<std::uint32_t> vector(const Operand& operand, int word = 0) const;
  Lanes<std::uint64_t> vector64(const Operand& operand) const;
  /// These write one or two registers, as the operand has, and only the active lanes.
  void set(const Operand& operand, std::uint64_t value);
  void set(const Operand& operand, const Lanes<std::uint64_t>& values);

  std::uint64_t exec() const { return scalar64(kExec); }

  template <class Action>
  void for_active_lanes(Action action) const {
    for (std::uint64_t left = exec(); left != 0; left &= left - 1) action(__builtin_ctzll(left));
  }

  /// Starts an access, and runs `finish` only when a wait forces it to end.
  void issue(Queue queue, std::function<void()> finish);
  /// The same for a load of `words[word][lane]`; a scalar load uses lane 0.
  void issue_load(Queue queue, const Operand& target, std::vector<Lanes<std::uint32_t>> words,
                  const std::function<void()>& finish = {});
  void wait(Queue queue, std::size_t allowed_in_flight);

  const int index;
  const Memory& memory;
  Lds& lds;
  State state = State::running;
  std::size_t next = 0;      ///< Counts instructions.
  std::uint64_t target = 0;  ///< The address that the last instruction jumped to, or 0.
  bool scc = false;
  int copies_in_flight = 0;
  Activity activity;

 private:
  struct Register {
    Lanes<std::uint32_t> lanes;
    int loads_in_flight = 0;
    Queue queue{};
  };

  std::size_t locate(const Operand& operand, int word) const;
  std::size_t locate_settled(const Operand& operand, int word) const;

  std::vector<Register> registers_;  ///< The scalar ones, which use lane 0, and then the others.
  std::array<std::deque<std::function<void()>>, 3> queues_;
};

}  // namespace nybl::emulator
