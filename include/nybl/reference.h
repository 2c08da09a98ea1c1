// Slow float64 versions of the operations, which share no arithmetic with any back end.
// Operands are unpacked and in host memory. Float outputs may also be f64.
#pragma once

#include "nybl/export.h"
#include "nybl/feed_forward.h"
#include "nybl/gemm.h"
#include "nybl/quantize.h"

namespace nybl::reference {

NYBL_API void quantize(const Tensor& x, const MutableMXFP4& out, Rounding rounding);
NYBL_API void quantize(const Tensor& x, const MutableScaled& out);
NYBL_API void dequantize(const MXFP4& q, const MutableTensor& out);
NYBL_API void dequantize(const Scaled& q, const MutableTensor& out);
NYBL_API void gemm(const GemmArgs& args);
NYBL_API void grouped_gemm(const GroupedGemmArgs& args);
NYBL_API void gemm_list(const GemmListArgs& args);
NYBL_API void swiglu(const SwigluArgs& args);
NYBL_API void moe(const MoeArgs& args);
NYBL_API void route(const RouteArgs& args);

}  // namespace nybl::reference
