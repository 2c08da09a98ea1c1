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

enum class Format : std::uint8_t { bf16, f16, f32, mxfp4, fp8, nvfp4, int4 };

struct FormatRow {
  Format format;
  DType dtype;  ///< How the public API names it.
  int element_bits;
  DType stored_as;  ///< The type of the array that holds its elements.
  bool serves_as_x;
  bool is_scaled;  ///< Whether it is one of `Scaled`, which core/scaled.h reads and writes.

  constexpr bool is_quantized() const { return stored_as != dtype; }
  /// The length of that array's rows, for rows of `cols` elements.
  constexpr std::int64_t stored_cols(std::int64_t cols) const {
    return cols * element_bits / (8 * byte_size(stored_as));
  }
};

inline constexpr std::array kFormats{
    FormatRow{Format::bf16, DType::bf16, 16, DType::bf16, true, false},
    FormatRow{Format::f16, DType::f16, 16, DType::f16, true, false},
    FormatRow{Format::f32, DType::f32, 32, DType::f32, true, false},
    FormatRow{Format::mxfp4, DType::mxfp4, 4, DType::u8, true, false},
    FormatRow{Format::fp8, DType::fp8, 8, DType::u8, true, true},
    FormatRow{Format::nvfp4, DType::nvfp4, 4, DType::u8, false, true},
    FormatRow{Format::int4, DType::int4, 4, DType::u8, false, true},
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
