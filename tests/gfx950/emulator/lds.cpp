#include "emulator/lds.h"

namespace nybl::emulator {

Lds::AccessId Lds::begin(Kind kind, int wave, const Instruction& instruction) {
  accesses_.push_back({kind, wave, epoch_, kInFlight, &instruction});
  return accesses_.size() - 1;
}

std::byte* Lds::touch(AccessId id, std::uint64_t offset, std::size_t bytes) {
  if (offset + bytes > data_.size() || offset % bytes != 0) {
    throw Fault("out-of-bounds or misaligned LDS access at byte " + std::to_string(offset));
  }
  const Access& access = accesses_[id];
  for (std::uint64_t at = offset; at < offset + bytes; ++at) {
    History& history = history_[at];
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
