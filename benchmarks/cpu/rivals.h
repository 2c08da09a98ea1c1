#pragma once

#include <memory>
#include <string>

#include "contender.h"
#include "workloads.h"

namespace nybl::bench {

/// ggml on the same MXFP4 weights, repacked, and the same activations in FP32. Throws unless it
/// takes its vector path. Defined under NYBL_HAS_GGML.
Contender ggml_gemm(const Gemm& gemm);

/// torch's `linear`, in a process of its own that lives as long as the contenders.
class Torch {
 public:
  explicit Torch(const std::string& python);

  /// On the same shape, and as cold. `dtype` is "bfloat16" or "float32".
  Contender linear(const Gemm& gemm, const std::string& dtype) const;

 private:
  class Child;
  std::shared_ptr<Child> child_;
};

}  // namespace nybl::bench
