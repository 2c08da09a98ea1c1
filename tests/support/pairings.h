// The ways in which activations meet FP8, NVFP4 or INT4 weights.
#pragma once

#include <vector>

#include "support/format.h"

namespace nybl::test {

using support::Format;
using support::kFp8Activations;
using support::kWhole;

struct Pairing {
  Format x;
  Format w;
};

/// Every kind of block, type of scale and zero point that weights of this type may have.
std::vector<Format> scalings_of(DType format);

/// BF16 and FP16 activations, each with a common scaling.
std::vector<Pairing> usual_pairings(DType format);
/// Those, and one more for each variant that a back end may give code of its own.
std::vector<Pairing> main_pairings(DType format);
/// The same, and FP8 activations where they are allowed.
std::vector<Pairing> gemm_pairings(DType format);

}  // namespace nybl::test
