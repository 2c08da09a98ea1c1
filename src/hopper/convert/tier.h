#pragma once

#include "core/arithmetic.h"

namespace nybl::hopper {

/// The narrowest type that holds a call's MXFP4 values exactly, once a row's scale is taken out.
enum class Tier : int { int8, fp8, bf16 };

/// How far a block's scale may lie below its row's largest, for each type to hold its values.
inline constexpr int kInt8Span = 3;
inline constexpr int kFp8Span = 14;

/// The narrowest and widest 8-bit tiers that a call may use. BF16 is always there behind them.
struct TierRange {
  Tier first;
  Tier last;
  int fp8_span = kFp8Span;
};

/// The tier is found on the device, so the host launches the kernels of every tier that may be
/// needed, and those of the others return at once.
struct TierGate {
  const Tier* found = nullptr;  ///< Null for a kernel that always runs.
  Tier tier = Tier::bf16;

  bool is_conditional() const { return found != nullptr; }
  NYBL_HOST_DEVICE bool is_open() const { return found == nullptr || *found == tier; }
};

}  // namespace nybl::hopper
