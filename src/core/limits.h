// The largest arguments that `ops` lets through, and so the largest that a back end must handle.
#pragma once

#include <cstdint>
#include <limits>

namespace nybl::core {

inline constexpr std::int64_t kMaxDimension = std::numeric_limits<std::int32_t>::max();
/// Far past any memory, and small enough that no count of bytes derived from it overflows.
inline constexpr std::int64_t kMaxElements = std::int64_t{1} << 48;
inline constexpr std::int64_t kMaxExperts = 4096;
inline constexpr std::int64_t kMaxProblems = 4096;
inline constexpr std::int64_t kMaxTopK = 32;

}  // namespace nybl::core
