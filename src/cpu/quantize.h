#pragma once

#include "core/problem.h"
#include "nybl/quantize.h"

namespace nybl::cpu {

void quantize(const core::Matrix& x, const core::Destination& out, Rounding rounding);
void dequantize(const core::Matrix& q, const core::MutableArray& out);

}  // namespace nybl::cpu
