// Conservative tests for shared bytes: they never miss any, and they clear the usual slices.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>

#include "nybl/tensor.h"

namespace nybl::core {

/// An argument, as in `x`, `w.scales` or `problems[3].out`. It is spelt only on failure.
struct Name {
  const char* head = "";
  const char* member = nullptr;
  int index = -1;

  Name() = default;
  Name(const char* name, const char* part = nullptr, int position = -1)
      : head(name), member(part), index(position) {}
};

/// The bytes of a tensor that is not empty.
struct Region {
  struct Axis {
    std::uint64_t step = 0;   ///< In bytes, without its sign.
    std::uint64_t reach = 0;  ///< From the first element to the last; 0 if there is only one.
  };

  Name name;
  bool written = false;
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
  std::array<Axis, kMaxRank> axes{};
};

/// Empty if the strides reach outside the address space.
std::optional<Region> region_of(const Tensor& tensor);

/// Whether two elements may have one address.
bool overlaps_itself(const Tensor& tensor);

struct Overlap {
  Name written;
  Name other;
};

/// A written region that may share bytes with another region. Reorders `regions`.
std::optional<Overlap> find_overlap(std::span<Region> regions);

}  // namespace nybl::core
