#pragma once

#include <cstdint>
#include <vector>

#include "contender.h"

namespace nybl::bench {

/// Prints how long packed FP8, NVFP4 and INT4 weights take beside MXFP4, at default precision.
void compare_formats(const std::vector<std::int64_t>& ms, std::int64_t n, std::int64_t k,
                     int rounds, Clock clock);

/// The same for NVFP4 and INT4 expert layers, whose matrices are `width` a side.
void compare_layers(const std::vector<std::int64_t>& tokens, std::int64_t width, int rounds,
                    Clock clock);

}  // namespace nybl::bench
