// Reads and writes the public views as doubles, straight from the definitions of the formats.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/fork.h"
#include "nybl/tensor.h"

namespace nybl::reference {

/// A tensor of lower rank takes the last values of `index`.
double load(const Tensor& tensor, const Dims& index);

/// Rounds once, to nearest with ties to even.
void store(const MutableTensor& tensor, const Dims& index, double value);

/// What `store` and then `load` would give.
double rounded(double value, DType dtype);

double from_e4m3(int byte);
double fp8_scale(const Tensor& scales, const Dims& index);

/// (groups, rows, columns), in elements, with 1 for what a lower rank lacks.
Dims extents(const Operand& operand);

void load_row(const Operand& operand, std::int64_t group, std::int64_t row, std::span<double> out);

/// The magnitudes of codes 0 to 7.
inline constexpr double kCodeValues[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};

/// For few elements, starting threads takes longer than the work. After a fork it would hang.
inline bool uses_threads(std::int64_t elements) {
  return elements > 1 << 14 && !core::survived_fork();
}

class Rows {
 public:
  Rows(std::int64_t count, std::int64_t length)
      : count_(count), length_(length), values_(count * length) {}

  std::int64_t count() const { return count_; }
  std::int64_t length() const { return length_; }
  std::span<double> operator[](std::int64_t row) {
    return std::span(values_).subspan(row * length_, length_);
  }
  std::span<const double> operator[](std::int64_t row) const {
    return std::span(values_).subspan(row * length_, length_);
  }

 private:
  std::int64_t count_;
  std::int64_t length_;
  std::vector<double> values_;
};

}  // namespace nybl::reference
