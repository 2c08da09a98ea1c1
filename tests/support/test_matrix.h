#pragma once

#include <cstdint>
#include <optional>
#include <ostream>

#include "nybl/tensor.h"
#include "tests/support/test_tensor.h"

namespace nybl::test {

enum class Storage : std::uint8_t { plain, packed, preshuffled, preshuffled_then_packed };

struct MatrixSpec {
  DType dtype = DType::bf16;
  Storage storage = Storage::plain;
  Layout layout{};
  Layout scale_layout{};
  int low_scale = 124;
  int high_scale = 127;
};

std::ostream& operator<<(std::ostream& out, const MatrixSpec& spec);

MatrixSpec random_matrix(Random& random, DType dtype, bool may_pack);

/// A float or MXFP4 operand. The host's copy is always plain; `upload` shuffles and packs it.
class TestMatrix {
 public:
  TestMatrix() = default;
  TestMatrix(Device device, const MatrixSpec& spec, const Shape& shape);

  /// For MXFP4, the code bytes.
  const TestTensor& values() const { return values_; }
  const TestTensor& scales() const { return scales_; }

  /// `deviation` is for floats only.
  void fill(Data data, Random& random, double deviation = 1) const;
  /// Sets elements `first` up to `last` of every row to zero.
  void zero_columns(std::int64_t first, std::int64_t last) const;
  void upload();
  bool unchanged() const { return values_.unchanged() && scales_.unchanged(); }

  Operand host() const;
  Operand view() const;
  /// The decoded values without their signs, as f32 on the host.
  support::OwnedTensor magnitudes() const;

 private:
  bool is_mxfp4() const { return spec_.dtype == DType::mxfp4; }
  Operand unpacked() const;
  void shuffle() const;

  MatrixSpec spec_;
  Shape shape_;
  TestTensor values_;
  TestTensor scales_;
  TestTensor shuffled_codes_;
  TestTensor shuffled_scales_;
  GuardedMemory storage_;
  std::optional<Packed> packed_;
};

/// Rows of the last matrix dimension but one, of a tensor or of plain MXFP4.
Operand slice_rows(const Operand& operand, std::int64_t first, std::int64_t count,
                   std::int64_t step = 1);

/// An optional bias.
std::optional<Tensor> if_present(const MutableTensor& tensor);

}  // namespace nybl::test
