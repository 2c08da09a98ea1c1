#include "tests/support/guarded_memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <new>
#include <vector>

#include "core/arithmetic.h"

namespace nybl::test {

GuardedMemory::GuardedMemory(Device device, std::size_t bytes, std::size_t offset,
                             std::size_t alignment)
    : bytes_(bytes) {
  if (device.type == DeviceType::cpu) {
    const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
    total_ = core::round_up(bytes, page);
    before_ = offset == 0 ? (total_ - bytes) / alignment * alignment : 0;
    const std::size_t mapped = total_ + 2 * page;
    void* const pages = mmap(nullptr, mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) throw std::bad_alloc();  // NOLINT(performance-no-int-to-ptr)
    pages_ = {pages, [mapped](void* old) { munmap(old, mapped); }};
    first_ = static_cast<std::byte*>(pages) + page;
    if (total_ != 0 && mprotect(first_, total_, PROT_READ | PROT_WRITE) != 0)
      throw std::bad_alloc();
  } else {
    const std::size_t band = without_gpu_bands ? 0 : 4096;
    before_ = band + offset;
    total_ = before_ + bytes + band;
    gpu_ = support::DeviceMemory(device, total_);
    first_ = gpu_.data();
  }
  poison();
}

void GuardedMemory::write(const void* source) const {
  if (!pages_) return gpu_.write(source, bytes_, before_);
  std::copy_n(static_cast<const std::byte*>(source), bytes_, data());
}

void GuardedMemory::read(void* target) const { read(target, before_, bytes_); }

void GuardedMemory::read(void* target, std::size_t offset, std::size_t bytes) const {
  if (!pages_) return gpu_.read(target, bytes, offset);
  std::copy_n(first_ + offset, bytes, static_cast<std::byte*>(target));
}

void GuardedMemory::poison() const {
  if (!pages_) return gpu_.fill(kPoison);
  std::fill_n(first_, total_, std::byte{kPoison});
}

bool GuardedMemory::bands_intact() const {
  std::vector<std::uint8_t> bands(total_ - bytes_);
  read(bands.data(), 0, before_);
  read(bands.data() + before_, before_ + bytes_, bands.size() - before_);
  return std::ranges::count(bands, kPoison) == std::ssize(bands);
}

}  // namespace nybl::test
