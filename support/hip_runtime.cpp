// Everything runs on HIP's default stream, and without graphs.
#include <memory>

#include "gfx950/hip.h"
#include "support/runtime.h"

namespace nybl::support {
namespace {

class HipRuntime final : public Runtime {
 public:
  void select(int index) const override { hip_.check(hip_.hipSetDevice(index), "hipSetDevice"); }

  void* allocate(std::size_t bytes) const override {
    void* memory = nullptr;
    hip_.check(hip_.hipMalloc(&memory, bytes), "hipMalloc");
    return memory;
  }

  void release(void* memory) const noexcept override { hip_.hipFree(memory); }

  void copy(void* target, const void* source, std::size_t bytes) const override {
    hip_.check(hip_.hipMemcpy(target, source, bytes, hip::kInferredFromPointers), "hipMemcpy");
    synchronize(nullptr);
  }

  void fill(void* target, std::uint8_t value, std::size_t bytes) const override {
    hip_.check(hip_.hipMemset(target, value, bytes), "hipMemset");
    synchronize(nullptr);
  }

  Stream create_stream() const override { return nullptr; }
  void destroy_stream(Stream /*stream*/) const noexcept override {}

  void synchronize(Stream /*stream*/) const override {
    hip_.check(hip_.hipDeviceSynchronize(), "hipDeviceSynchronize");
  }

  double seconds(const Work& work, Stream stream) const override {
    const auto start = make_event();
    const auto stop = make_event();
    hip_.check(hip_.hipEventRecord(start.get(), stream), "hipEventRecord");
    work();
    hip_.check(hip_.hipEventRecord(stop.get(), stream), "hipEventRecord");
    hip_.check(hip_.hipEventSynchronize(stop.get()), "hipEventSynchronize");
    float milliseconds = 0;
    hip_.check(hip_.hipEventElapsedTime(&milliseconds, start.get(), stop.get()),
               "hipEventElapsedTime");
    return milliseconds * 1e-3;
  }

  Work capture(const Work& work, Stream /*stream*/) const override { return work; }

 private:
  std::shared_ptr<void> make_event() const {
    hip::Event event = nullptr;
    hip_.check(hip_.hipEventCreate(&event), "hipEventCreate");
    return {event, hip_.hipEventDestroy};
  }

  const hip::Runtime& hip_ = hip::Runtime::get();
};

}  // namespace

const Runtime& hip_runtime() {
  static const HipRuntime runtime;
  return runtime;
}

}  // namespace nybl::support
