#pragma once

#include "core/arithmetic.h"

namespace nybl::hopper {

/// The narrowest type that holds a call's MXFP4 values exactly, once a row's scale is taken out.
enum class Tier : int { int8, fp8, bf16 };

/// The tier is found on the device, so the host launches the kernels of every tier that may be
/// needed, and those of the others return at once.
struct TierGate {
  const Tier* found = nullptr;  ///< Null for a kernel that always runs.
  Tier tier = Tier::bf16;

  NYBL_HOST_DEVICE bool is_open() const { return found == nullptr || *found == tier; }
};

}  // namespace nybl::hopper
