// Device memory is host memory, of which a kernel may touch only the bytes mapped here.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>

namespace nybl::emulator {

class Memory {
 public:
  /// Ranges must not overlap, and no access may span two.
  void map(const void* data, std::size_t bytes, bool writable);
  /// Removes, whole, every range that has one of these bytes.
  void unmap(const void* data, std::size_t bytes);

  /// Both throw a `Fault` for bytes that are not mapped, or not aligned as the hardware asks.
  void read(std::uint64_t address, void* target, std::size_t bytes) const;
  void write(std::uint64_t address, const void* source, std::size_t bytes) const;

 private:
  struct Range {
    std::uint64_t end;
    bool writable;
  };

  void* locate(std::uint64_t address, std::size_t bytes, bool writing) const;

  std::map<std::uint64_t, Range> ranges_;
};

}  // namespace nybl::emulator
