#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "nybl/tensor.h"
#include "support/device.h"

namespace nybl::test {

/// NaN as any float and as a scale, and −1 as an integer.
inline constexpr std::uint8_t kPoison = 0xFF;

/// Poisoned memory between poisoned bands. On the CPU, pages that fault lie beyond the bands, and
/// one band is left out, so that a stray read is caught too. Copies share the memory.
class GuardedMemory {
 public:
  /// Set under a sanitizer, which finds stray accesses on a GPU only where there is no band.
  static inline bool without_gpu_bands = false;

  GuardedMemory() = default;
  /// With no `offset`, the CPU's memory ends at a faulting page, and otherwise starts at one. A
  /// GPU's starts `offset` bytes after a multiple of 256.
  GuardedMemory(Device device, std::size_t bytes, std::size_t offset = 0,
                std::size_t alignment = 1);

  std::byte* data() const { return first_ + before_; }
  Buffer buffer() const { return {data(), bytes_}; }

  void write(const void* source) const;
  void read(void* target) const;
  void poison() const;
  bool bands_intact() const;

 private:
  void read(void* target, std::size_t offset, std::size_t bytes) const;

  support::DeviceMemory gpu_;
  std::shared_ptr<void> pages_;
  std::byte* first_ = nullptr;
  std::size_t before_ = 0;
  std::size_t bytes_ = 0;
  std::size_t total_ = 0;
};

}  // namespace nybl::test
