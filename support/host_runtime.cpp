#include <chrono>
#include <cstring>
#include <new>

#include "support/runtime.h"

namespace nybl::support {
namespace {

constexpr std::align_val_t kAlignment{256};

class HostRuntime final : public Runtime {
 public:
  void select(int /*index*/) const override {}
  void* allocate(std::size_t bytes) const override { return ::operator new(bytes, kAlignment); }
  void release(void* memory) const noexcept override { ::operator delete(memory, kAlignment); }

  void copy(void* target, const void* source, std::size_t bytes) const override {
    std::memcpy(target, source, bytes);
  }

  void fill(void* target, std::uint8_t value, std::size_t bytes) const override {
    std::memset(target, value, bytes);
  }

  Stream create_stream() const override { return nullptr; }
  void destroy_stream(Stream /*stream*/) const noexcept override {}
  void synchronize(Stream /*stream*/) const override {}

  double seconds(const Work& work, Stream /*stream*/) const override {
    const auto start = std::chrono::steady_clock::now();
    work();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

  Work capture(const Work& work, Stream /*stream*/) const override { return work; }
};

}  // namespace

const Runtime& host_runtime() {
  static const HostRuntime runtime;
  return runtime;
}

}  // namespace nybl::support
