// The calls that differ between kinds of device. Everyone else uses the classes in device.h.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "nybl/tensor.h"

namespace nybl::support {

using Work = std::function<void()>;

/// Acts on the device last selected by this thread. Failures throw `Error`, except on release.
class Runtime {
 public:
  virtual ~Runtime() = default;

  virtual void select(int index) const = 0;
  virtual void* allocate(std::size_t bytes) const = 0;
  virtual void release(void* memory) const noexcept = 0;
  /// Both wait for all earlier work on the device, and are complete on return.
  virtual void copy(void* target, const void* source, std::size_t bytes) const = 0;
  virtual void fill(void* target, std::uint8_t value, std::size_t bytes) const = 0;

  virtual Stream create_stream() const = 0;
  virtual void destroy_stream(Stream stream) const noexcept = 0;
  virtual void synchronize(Stream stream) const = 0;
  virtual double seconds(const Work& work, Stream stream) const = 0;
  /// Returns what replays `work` on `stream`.
  virtual Work capture(const Work& work, Stream stream) const = 0;
};

const Runtime& host_runtime();
const Runtime& cuda_runtime();
const Runtime& hip_runtime();

}  // namespace nybl::support
