// Products whose every buffer touches a page that faults.
#pragma once

#include <gtest/gtest.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "nybl/nybl.h"
#include "support/random.h"
#include "support/tensors.h"
#include "tests/support/guarded_memory.h"

namespace nybl::cpu_test {

/// Which end of each buffer touches its guard page.
enum class Guard : std::uint8_t { behind, before };

/// Owns poisoned buffers.
class Buffers {
 public:
  explicit Buffers(Guard guard = Guard::behind) : guard_(guard) {}

  void* bytes(std::size_t count, std::size_t alignment);
  Buffer buffer(std::size_t count) { return {bytes(count, kBufferAlignment), count}; }
  MutableTensor matrix(DType dtype, std::int64_t rows, std::int64_t cols, bool transposed = false);

 private:
  Guard guard_;
  std::vector<test::GuardedMemory> buffers_;
};

void fill(const MutableTensor& matrix,
          const std::function<double(std::int64_t row, std::int64_t col)>& value);

/// Normal floats, or random codes with scale bytes from 120 to 134.
Operand random_operand(Buffers& memory, support::Random& random, DType dtype, std::int64_t rows,
                       std::int64_t cols, bool transposed = false);

/// An FP32 result, by rows.
std::vector<double> multiply(Buffers& memory, const Operand& x, const Operand& w,
                             const Options& options = {});

/// The float64 result for operands that are not packed.
std::vector<double> expected_product(const Operand& x, const Operand& w);

/// Of floats or MXFP4, by rows.
std::vector<double> elements_of(Buffers& memory, const Operand& operand);

/// Holds each output to the documented bound, plus FP32's own rounding of subnormals.
testing::AssertionResult is_within_bound(Buffers& memory, const Operand& x, const Operand& w,
                                         std::int64_t k);

struct Types {
  DType x;
  DType w;
  Precision precision;
};

/// One for each micro-kernel and each way to prepare activations.
inline constexpr Types kAllTypes[] = {
    {DType::bf16, DType::bf16, Precision::full}, {DType::f16, DType::f16, Precision::full},
    {DType::f32, DType::f32, Precision::full},   {DType::bf16, DType::mxfp4, Precision::full},
    {DType::f32, DType::mxfp4, Precision::fast}, {DType::mxfp4, DType::mxfp4, Precision::full},
    {DType::f16, DType::mxfp4, Precision::full}};

}  // namespace nybl::cpu_test
