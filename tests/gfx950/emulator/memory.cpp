#include "emulator/memory.h"

#include <algorithm>
#include <cstring>
#include <string>

#include "emulator/instruction.h"

namespace nybl::emulator {

void Memory::map(const void* data, std::size_t bytes, bool writable) {
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  ranges_[address] = {address + bytes, writable};
}

void Memory::unmap(const void* data, std::size_t bytes) {
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  auto first = ranges_.lower_bound(address);
  if (first != ranges_.begin() && std::prev(first)->second.end > address) --first;
  ranges_.erase(first, ranges_.lower_bound(address + bytes));
}

void Memory::read(std::uint64_t address, void* target, std::size_t bytes) const {
  std::memcpy(target, locate(address, bytes, false), bytes);
}

void Memory::write(std::uint64_t address, const void* source, std::size_t bytes) const {
  std::memcpy(locate(address, bytes, true), source, bytes);
}

void* Memory::locate(std::uint64_t address, std::size_t bytes, bool writing) const {
  const auto fail = [&](const char* problem) {
    throw Fault(std::string(problem) + (writing ? " write of " : " read of ") +
                std::to_string(bytes) + " bytes at " + std::to_string(address));
  };
  const auto above = ranges_.upper_bound(address);
  if (above == ranges_.begin()) fail("out-of-bounds");
  const Range& range = std::prev(above)->second;
  if (address >= range.end || bytes > range.end - address) fail("out-of-bounds");
  if (writing && !range.writable) fail("forbidden");
  if (address % std::min<std::size_t>(bytes, 4) != 0) fail("misaligned");
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace nybl::emulator
