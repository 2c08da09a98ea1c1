// Weights into panels, and back.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/problem.h"
#include "cpu/plane.h"

namespace nybl::cpu {

std::size_t packed_size(const core::Matrix& w);
void pack(const core::Matrix& w, void* storage);
void unpack(const core::Matrix& packed, const core::Destination& out);

/// The rows of one panel, and `cols` columns. Either may reach past the plane.
struct Window {
  std::int64_t row = 0;
  std::int64_t col = 0;
  std::int64_t cols = 0;
};

void write_panel(const Plane& plane, const Window& window, std::byte* out);

}  // namespace nybl::cpu
