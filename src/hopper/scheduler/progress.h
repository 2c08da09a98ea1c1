#pragma once

#include <cstdint>

namespace nybl::hopper {

/// How far one of an expert layer's two GEMMs has come. The sort clears both.
struct Progress {
  std::uint32_t claims;  ///< Tiles that blocks have taken after their first.

  // For head_start.cuh.
  std::uint32_t warps;         ///< Of all consumers,
  std::uint32_t stored_warps;  ///< and those that have stored their part of the first wave.
  int first_group;             ///< That wave has all groups before this one,
  std::uint32_t groups;        ///< and these of the 32 from there.
};

}  // namespace nybl::hopper
