#include "emulator/lds.h"

#include <algorithm>

namespace nybl::emulator {

// There are 64 banks of one word. The lanes of a phase are served together, and take a cycle for
// each different word that they want of one bank.
int bank_conflicts(std::span<const std::uint32_t, 64> addresses, std::uint64_t active, int bytes) {
  constexpr int kBanks = 64;
  constexpr std::uint64_t kFirst = 0x0FF0F00F;  // Lanes 0 to 3, 12 to 15 and 20 to 27.
  constexpr std::uint64_t kSecond = kFirst ^ 0xFFFFFFFF;
  static const std::vector<std::uint64_t> kNarrow{~std::uint64_t{0}};
  static const std::vector<std::uint64_t> kWide{kFirst, kSecond, kFirst << 32, kSecond << 32};

  int conflicts = 0;
  for (const std::uint64_t phase : bytes == kWordBytes ? kNarrow : kWide) {
    std::vector<std::uint32_t> wanted;
    for (std::size_t lane = 0; lane < addresses.size(); ++lane) {
      if (((phase & active) >> lane & 1) != 0) wanted.push_back(addresses[lane]);
    }
    std::ranges::sort(wanted);
    wanted.erase(std::unique(wanted.begin(), wanted.end()), wanted.end());
    std::array<int, kBanks> cycles{};  // Reads are aligned, so their first banks tell.
    for (const std::uint32_t address : wanted) ++cycles[address / kWordBytes % kBanks];
    conflicts += std::max(std::ranges::max(cycles) - 1, 0);
  }
  return conflicts;
}

Lds::AccessId Lds::begin(Kind kind, int wave, const Instruction& instruction) {
  accesses_.push_back({kind, wave, epoch_, kInFlight, &instruction});
  return accesses_.size() - 1;
}

std::byte* Lds::touch(AccessId id, std::uint64_t offset, std::size_t bytes) {
  if (offset + bytes > data_.size() || offset % bytes != 0) {
    throw Fault("out-of-bounds or misaligned LDS access at byte " + std::to_string(offset));
  }
  const Access& access = accesses_[id];
  for (std::uint64_t at = offset; at < offset + bytes; at += kWordBytes) {
    History& history = history_[at / kWordBytes];
    expect_ordered(history.writer, access, at);
    if (access.kind != Kind::read) {
      for (const AccessId reader : history.readers) expect_ordered(reader, access, at);
      history = {id, {}};
    } else if (history.writer == kNone) {
      throw Fault("LDS hazard at byte " + std::to_string(at) + ": " + describe(access) +
                  " follows no write");
    } else {
      history.readers[access.wave] = id;
    }
  }
  return &data_[offset];
}

void Lds::expect_ordered(AccessId earlier, const Access& later, std::uint64_t offset) const {
  if (earlier == kNone) return;
  const Access& first = accesses_[earlier];
  if (first.ended < later.began) return;
  if (first.wave == later.wave && &first != &later) {
    // A wave's ds_ instructions pass through one queue, but its copies go another way.
    const bool same_queue = first.kind != Kind::copy && later.kind != Kind::copy;
    if (same_queue || first.ended != kInFlight) return;
  }
  throw Fault("LDS hazard at byte " + std::to_string(offset) + ": " + describe(first) +
              " is not ordered with " + describe(later));
}

std::string Lds::describe(const Access& access) {
  return "wave " + std::to_string(access.wave) + "'s " + access.instruction->mnemonic +
         " of epoch " + std::to_string(access.began);
}

}  // namespace nybl::emulator
