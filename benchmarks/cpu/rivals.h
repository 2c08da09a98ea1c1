#pragma once

#include <string>

#include "contender.h"
#include "workloads.h"

namespace nybl::bench {

/// ggml on the same MXFP4 weights, repacked, and the same activations in FP32. Throws unless it
/// takes its vector path. Defined under NYBL_HAS_GGML.
Contender ggml_gemm(const Gemm& gemm);

/// torch's FP32 product, in a process of `python` that lives as long as the result.
Contender torch_gemm(const GemmShape& shape, const std::string& python);

}  // namespace nybl::bench
