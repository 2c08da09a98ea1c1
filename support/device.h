// Memory, streams and graphs, with one interface for the CPU and every GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "nybl/tensor.h"
#include "support/runtime.h"

namespace nybl::support {

/// Uninitialised memory at a multiple of 256 bytes. Copies and fills wait for all earlier work on
/// the device and are complete on return, so none may happen while a graph is being captured.
/// Copies of this object share the memory.
class DeviceMemory {
 public:
  DeviceMemory() = default;
  DeviceMemory(Device device, std::size_t bytes);

  Device device() const { return device_; }
  std::byte* data() const { return static_cast<std::byte*>(memory_.get()); }
  std::size_t size() const { return bytes_; }
  Buffer buffer() const { return {data(), bytes_}; }

  /// `source` and `target` are on the host or on this device.
  void write(const void* source, std::size_t bytes, std::size_t offset = 0) const;
  void read(void* target, std::size_t bytes, std::size_t offset = 0) const;
  void fill(std::uint8_t value) const;

 private:
  Device device_;
  std::size_t bytes_ = 0;
  std::shared_ptr<void> memory_;
};

class DeviceStream {
 public:
  explicit DeviceStream(Device device);

  Stream get() const { return stream_.get(); }
  void synchronize() const;

  /// Runs `work`, which uses this stream, and gives the time that it took on the device.
  double seconds(const Work& work) const;

  /// Records what `work` puts on this stream as a graph, and returns a function that replays it.
  /// Only CUDA has graphs: elsewhere the function calls `work`, whose captures must live on.
  Work capture(const Work& work) const;

 private:
  Device device_;
  std::shared_ptr<void> stream_;
};

}  // namespace nybl::support
