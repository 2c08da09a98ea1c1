// Calls of any shape, whose operands are cut from a few large buffers of repeated random data.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <istream>
#include <map>
#include <string>
#include <vector>

#include "nybl/nybl.h"
#include "support/random.h"

namespace nybl::cost_model {

/// One line of the input. For `swiglu` and `moe`, `n` is H and `k` is D.
struct Shape {
  std::string operation;
  std::string weights;  ///< A format's name, perhaps with "-fast" for the precision.
  std::int64_t tokens = 0, n = 0, k = 0, experts = 0, top_k = 0;

  bool is_layer() const { return operation == "swiglu" || operation == "moe"; }
  std::int64_t out_rows() const { return operation == "grouped_gemm" ? tokens * top_k : tokens; }
  std::int64_t out_cols() const { return is_layer() ? k : n; }
};

std::istream& operator>>(std::istream& in, Shape& shape);

class Operands {
 public:
  explicit Operands(cudaStream_t stream);

  /// Packs the shape's weights and draws its routing. Throws if the buffers are too small for it.
  void prepare(const Shape& shape);

  /// Each call reads other weights than the one before, so that L2 is cold.
  void call();

  /// The first and last features of every token, from a call on fixed weights.
  std::vector<float> sample_of_result();

 private:
  /// Copies of one packed matrix.
  struct Weights {
    std::byte* buffer;
    Packed first{};
    std::size_t bytes = 0;  ///< Of all experts.
    std::size_t copies = 0;
    std::size_t next = 0;

    Packed take();
  };

  Operand plain_weights(std::int64_t rows, std::int64_t cols);
  void fill(Weights& weights, std::int64_t rows, std::int64_t cols, int each_call);

  cudaStream_t stream_;
  support::Random random_{0};
  Shape shape_;
  std::map<DType, std::vector<std::byte*>> plain_;  ///< The parts of each format.
  Weights first_;
  Weights down_;
  std::byte* x_;
  std::byte* out_;
  std::byte* workspace_;
  std::byte* routing_;
};

}  // namespace nybl::cost_model
