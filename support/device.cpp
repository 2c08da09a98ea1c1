#include "support/device.h"

#include "nybl/error.h"

namespace nybl::support {
namespace {

const Runtime& runtime_for(DeviceType type) {
  if (type == DeviceType::cpu) return host_runtime();
  if (type == DeviceType::rocm) return hip_runtime();
#ifdef NYBL_HAS_HOPPER
  if (type == DeviceType::cuda) return cuda_runtime();
#endif
  throw Error("this build has no CUDA runtime");
}

const Runtime& select(Device device) {
  const Runtime& runtime = runtime_for(device.type);
  runtime.select(device.index);
  return runtime;
}

void check_range(std::size_t offset, std::size_t bytes, std::size_t size) {
  if (offset > size || bytes > size - offset) throw Error("DeviceMemory: a copy passes the end");
}

}  // namespace

DeviceMemory::DeviceMemory(Device device, std::size_t bytes) : device_(device), bytes_(bytes) {
  if (bytes == 0) return;
  const Runtime& runtime = select(device);
  memory_ = {runtime.allocate(bytes), [&runtime](void* memory) { runtime.release(memory); }};
}

void DeviceMemory::write(const void* source, std::size_t bytes, std::size_t offset) const {
  check_range(offset, bytes, bytes_);
  if (bytes != 0) select(device_).copy(data() + offset, source, bytes);
}

void DeviceMemory::read(void* target, std::size_t bytes, std::size_t offset) const {
  check_range(offset, bytes, bytes_);
  if (bytes != 0) select(device_).copy(target, data() + offset, bytes);
}

void DeviceMemory::fill(std::uint8_t value) const {
  if (bytes_ != 0) select(device_).fill(data(), value, bytes_);
}

DeviceStream::DeviceStream(Device device) : device_(device) {
  const Runtime& runtime = select(device);
  stream_ = {runtime.create_stream(), [&runtime](Stream old) { runtime.destroy_stream(old); }};
}

void DeviceStream::synchronize() const { select(device_).synchronize(get()); }

double DeviceStream::seconds(const Work& work) const {
  return select(device_).seconds(work, get());
}

Work DeviceStream::capture(const Work& work) const { return select(device_).capture(work, get()); }

}  // namespace nybl::support
