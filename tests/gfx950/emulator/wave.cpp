#include "emulator/wave.h"

#include <utility>

namespace nybl::emulator {
namespace {

using Kind = Operand::Kind;

constexpr int kScalarRegisters = 128;
/// As a float it is NaN, and as an address it is not mapped.
constexpr std::uint32_t kUndefined = 0xFFDEADFF;

}  // namespace

Wave::Wave(int number, int vector_registers, const Memory& global, Lds& shared)
    : index(number), memory(global), lds(shared), registers_(kScalarRegisters + vector_registers) {
  for (Register& each : registers_) each.lanes.fill(kUndefined);
}

std::size_t Wave::locate(const Operand& operand, int word) const {
  const std::size_t at =
      (operand.kind == Kind::vector ? kScalarRegisters : 0) + operand.first + word;
  if (word >= operand.count || at >= registers_.size()) throw Fault("no such register");
  return at;
}

std::size_t Wave::locate_settled(const Operand& operand, int word) const {
  const std::size_t at = locate(operand, word);
  if (registers_[at].loads_in_flight != 0) {
    throw Fault((operand.kind == Kind::vector ? "v" : "s") + std::to_string(operand.first + word) +
                " is used before the wait for its load");
  }
  return at;
}

std::uint32_t Wave::scalar(const Operand& operand, int word) const {
  if (operand.kind == Kind::constant) return word < 2 ? operand.value >> 32 * word : 0;
  if (operand.kind != Kind::scalar) throw Fault("expected a scalar operand");
  return registers_[locate_settled(operand, word)].lanes[0];
}

std::uint64_t Wave::scalar64(const Operand& operand) const {
  return scalar(operand) | std::uint64_t{scalar(operand, 1)} << 32;
}

Lanes<std::uint32_t> Wave::vector(const Operand& operand, int word) const {
  Lanes<std::uint32_t> result;
  if (operand.kind == Kind::vector) {
    result = registers_[locate_settled(operand, word)].lanes;
  } else {
    result.fill(scalar(operand, word));
  }
  if (operand.mask != ~0U) {
    for (std::uint32_t& value : result) value = value >> operand.shift & operand.mask;
  }
  return result;
}

Lanes<std::uint64_t> Wave::vector64(const Operand& operand) const {
  const auto low = vector(operand);
  const auto high = vector(operand, 1);
  Lanes<std::uint64_t> result;
  for (int lane = 0; lane < kLanes; ++lane)
    result[lane] = low[lane] | std::uint64_t{high[lane]} << 32;
  return result;
}

void Wave::set(const Operand& operand, std::uint64_t value) {
  for (int word = 0; word < operand.count; ++word) {
    registers_[locate_settled(operand, word)].lanes[0] = value >> 32 * word;
  }
}

void Wave::set(const Operand& operand, const Lanes<std::uint64_t>& values) {
  for (int word = 0; word < operand.count; ++word) {
    auto& lanes = registers_[locate_settled(operand, word)].lanes;
    for_active_lanes([&](int lane) { lanes[lane] = values[lane] >> 32 * word; });
  }
}

void Wave::issue(Queue queue, std::function<void()> finish) {
  queues_[static_cast<int>(queue)].push_back(std::move(finish));
}

void Wave::issue_load(Queue queue, const Operand& target, std::vector<Lanes<std::uint32_t>> words,
                      const std::function<void()>& finish) {
  for (int word = 0; word < target.count; ++word) {
    // Two loads may fill one register only if they end in order.
    const bool in_order =
        queue != Queue::scalar_memory && registers_[locate(target, word)].queue == queue;
    Register& filled = registers_[in_order ? locate(target, word) : locate_settled(target, word)];
    ++filled.loads_in_flight;
    filled.queue = queue;
  }
  const std::uint64_t active = queue == Queue::scalar_memory ? 1 : exec();
  issue(queue, [this, target, active, finish, words = std::move(words)] {
    for (int word = 0; word < target.count; ++word) {
      Register& filled = registers_[locate(target, word)];
      --filled.loads_in_flight;
      for (int lane = 0; lane < kLanes; ++lane) {
        if ((active >> lane & 1) != 0) filled.lanes[lane] = words[word][lane];
      }
    }
    if (finish) finish();
  });
}

void Wave::wait(Queue queue, std::size_t allowed_in_flight) {
  if (queue == Queue::scalar_memory && allowed_in_flight > 0) return;
  auto& accesses = queues_[static_cast<int>(queue)];
  for (; accesses.size() > allowed_in_flight; accesses.pop_front()) accesses.front()();
}

}  // namespace nybl::emulator
