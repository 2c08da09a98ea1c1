#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <ostream>

#include "nybl/tensor.h"
#include "tests/support/pairings.h"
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
  std::optional<Scaling> scaling{};  ///< Where it is not the type's usual one.

  Format format() const { return scaling ? Format(dtype, *scaling) : dtype; }
};

inline MatrixSpec stored(const Format& format, Storage storage = Storage::plain) {
  return {.dtype = format.dtype, .storage = storage, .scaling = format.scaling};
}

std::ostream& operator<<(std::ostream& out, const MatrixSpec& spec);

MatrixSpec random_matrix(Random& random, const Format& format, bool may_pack);

/// An operand of any format. The host's copy is always plain; `upload` shuffles and packs it.
class TestMatrix {
 public:
  TestMatrix() = default;
  TestMatrix(Device device, const MatrixSpec& spec, const Shape& shape);

  /// For a quantised format, the code bytes.
  const TestTensor& values() const { return values_; }
  const TestTensor& scales() const { return scales_; }
  /// INT4's zeros, or NVFP4's global scales. A lone matrix has [1] of those.
  const TestTensor& extra() const { return extra_; }
  std::array<TestTensor, 3> tensors() const { return {values_, scales_, extra_}; }
  /// With the sides that this matrix has for `kWhole`.
  const Format& format() const { return format_; }

  /// `deviation` is not for MXFP4.
  void fill(Data data, Random& random, double deviation = 1) const;
  void fill(Random& random, const support::Distribution& distribution) const;
  /// Multiplies each block's scale by a power of two that keeps it in its type's range, or by -1,
  /// 0 or NaN. E8M0 has no sign and no zero, and ignores those.
  void multiply_scales(const std::function<double(const Dims& block)>& factor) const;
  /// Multiplies every value by 2^power, for NVFP4 through the global scales.
  void shift(int power) const;
  /// Sets elements `first` up to `last` of every row to zero. Not for INT4.
  void zero_columns(std::int64_t first, std::int64_t last) const;
  void upload();
  bool unchanged() const;

  support::Parts host_parts() const {
    return {format_, values_.host(), scales_.host(), extra_.host()};
  }
  support::Parts plain_parts() const {
    return {format_, values_.view(), scales_.view(), extra_.view()};
  }
  Operand host() const { return host_parts().operand(); }
  Operand view() const;
  /// The decoded values without their signs, as f32 on the host.
  support::OwnedTensor magnitudes() const;

 private:
  Operand unpacked() const;
  void shuffle() const;

  MatrixSpec spec_;
  Format format_;
  Shape shape_;
  TestTensor values_;
  TestTensor scales_;
  TestTensor extra_;
  TestTensor shuffled_codes_;
  TestTensor shuffled_scales_;
  GuardedMemory storage_;
  std::optional<Packed> packed_;
};

/// Rows of the last matrix dimension but one, of a plain operand. FP8's must start in the first
/// `step` rows of a block, or lie in one.
Operand slice_rows(const Operand& operand, std::int64_t first, std::int64_t count,
                   std::int64_t step = 1);

/// An optional bias.
std::optional<Tensor> if_present(const MutableTensor& tensor);

}  // namespace nybl::test
