#pragma once

#include "core/arithmetic.h"

namespace nybl::hopper {

/// The shared memory that pair_sort.cuh needs, given the warps that have pairs.
NYBL_HOST_DEVICE int pair_sort_bytes(int experts, int warps) {
  return (32 + (2 + warps) * experts) * int{sizeof(int)};
}

}  // namespace nybl::hopper
