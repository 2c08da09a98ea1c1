// The formats that an operand may have. Each quantised one has its rules in a file beside this.
//
// Code that depends on a format either reads this table or switches over `Format` with no default,
// so that the compiler names every place that a new one must reach.
#pragma once

#include <array>
#include <cstdint>

#include "formats/mxfp4.h"
#include "nybl/tensor.h"

namespace nybl::core {

enum class Format : std::uint8_t { bf16, f16, f32, mxfp4 };

struct FormatRow {
  Format format;
  DType dtype;  ///< How the public API names it.
  int element_bits;
  DType stored_as;    ///< The type of the array that holds its elements.
  int scale_columns;  ///< How many elements of a row share a scale, or 0.

  constexpr bool is_quantized() const { return scale_columns > 0; }
  /// The length of that array's rows, for rows of `cols` elements.
  constexpr std::int64_t stored_cols(std::int64_t cols) const {
    return cols * element_bits / (8 * byte_size(stored_as));
  }
};

inline constexpr std::array kFormats{
    FormatRow{Format::bf16, DType::bf16, 16, DType::bf16, 0},
    FormatRow{Format::f16, DType::f16, 16, DType::f16, 0},
    FormatRow{Format::f32, DType::f32, 32, DType::f32, 0},
    FormatRow{Format::mxfp4, DType::mxfp4, 4, DType::u8, kBlockElements},
};

constexpr const FormatRow& row_of(Format format) { return kFormats.at(static_cast<int>(format)); }

/// Throws for a type that no operand may have.
constexpr Format format_of(DType dtype) {
  for (const FormatRow& row : kFormats) {
    if (row.dtype == dtype) return row.format;
  }
  throw Error("expected the type of an operand");
}

/// Ends a switch that has a case for every value.
[[noreturn]] inline void unknown_case() { throw Error("nybl met a value that it has no case for"); }

}  // namespace nybl::core
