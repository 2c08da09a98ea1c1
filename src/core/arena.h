#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "core/arithmetic.h"
#include "nybl/tensor.h"

namespace nybl::core {

/// Cuts a workspace into aligned parts. Run on no workspace it only measures, so that one function
/// gives both the size and the layout.
class Arena {
 public:
  static constexpr std::size_t kAlignment = 256;

  Arena() = default;
  explicit Arena(Buffer workspace)
      : base_(round_up(reinterpret_cast<std::uintptr_t>(workspace.data), kAlignment)) {}

  template <class T = std::byte>
  T* take(std::size_t count) {
    const std::uintptr_t address = base_ + used_;
    used_ += round_up(count * sizeof(T), kAlignment);
    return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr): base_ may be 0.
  }

  Buffer take_buffer(std::size_t bytes) { return {take(bytes), bytes}; }

  /// What the parts so far leave of this arena's `workspace`.
  Buffer rest_of(Buffer workspace) {
    if (workspace.data == nullptr) return {};
    return {take(0), workspace.bytes - std::min(size(), workspace.bytes)};
  }

  /// The workspace that holds all parts so far, wherever it starts.
  std::size_t size() const { return used_ == 0 ? 0 : used_ + kAlignment; }

 private:
  std::uintptr_t base_ = 0;
  std::size_t used_ = 0;
};

}  // namespace nybl::core
