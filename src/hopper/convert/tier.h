// Which type can hold a call's MXFP4 values exactly depends on its rows' spans: how far a block's
// scale lies below its row's largest, not counting blocks of zeros.
#pragma once

#include <limits>

#include "core/arithmetic.h"

namespace nybl::hopper {

/// The widest that each type holds, once a row's factor is taken out.
inline constexpr int kInt8Span = 3;
inline constexpr int kFp8Span = 14;
inline constexpr int kF16Span = 30;
/// Of a row with a NaN scale, or whose factor is far from 1. Only BF16 takes it.
inline constexpr int kNoSpan = 255;

/// A row's factor lies this many binades below its largest scale, so that 6 becomes 384.
inline constexpr int kHeadroom = 6;

/// Spans are known on the device, so the host launches the kernels of every tier that may be
/// needed, and those of the others return at once.
struct TierGate {
  const int* value = nullptr;  ///< A span or a count of rows; null for a kernel that always runs.
  int lowest = 0;
  int highest = std::numeric_limits<int>::max();

  NYBL_HOST_DEVICE bool is_conditional() const { return value != nullptr; }
  NYBL_HOST_DEVICE bool is_open() const {
    return value == nullptr || (*value >= lowest && *value <= highest);
  }
};

}  // namespace nybl::hopper
