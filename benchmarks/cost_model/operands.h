// Calls of any shape, whose operands are cut from a few large buffers of random data.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <istream>
#include <string>
#include <vector>

#include "nybl/nybl.h"
#include "support/random.h"

namespace nybl::cost_model {

/// One line of the input. For `swiglu` and `moe`, `n` is H and `k` is D.
struct Shape {
  std::string operation;
  std::string weights;  ///< "bf16" or "mxfp4".
  std::int64_t tokens = 0, n = 0, k = 0, experts = 0, top_k = 0;

  bool is_layer() const { return operation == "swiglu" || operation == "moe"; }
  std::int64_t out_rows() const { return operation == "grouped_gemm" ? tokens * top_k : tokens; }
  std::int64_t out_cols() const { return is_layer() ? k : n; }
};

std::istream& operator>>(std::istream& in, Shape& shape);

class Operands {
 public:
  explicit Operands(cudaStream_t stream);

  /// Draws the shape's routing. Throws if the buffers are too small for it.
  void prepare(const Shape& shape);

  /// Each call reads other weights than the one before, so that L2 is cold.
  void call();

  /// The first and last features of every token, from a call on fixed weights.
  std::vector<float> sample_of_result();

 private:
  Packed next_weights(std::int64_t rows, std::int64_t cols);

  cudaStream_t stream_;
  support::Random random_{0};
  Shape shape_;
  std::size_t next_weight_ = 0;
  std::byte* bf16_;  ///< Activations come from here too.
  std::byte* mxfp4_;
  std::byte* out_;
  std::byte* workspace_;
  std::byte* routing_;
};

}  // namespace nybl::cost_model
