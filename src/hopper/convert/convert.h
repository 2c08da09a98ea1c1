// Kernels that turn a matrix from one form into another.
#pragma once

#include "hopper/convert/tier.h"
#include "hopper/launch/launcher.h"
#include "hopper/operands/packed_layout.h"

namespace nybl::hopper {

/// The groups of weights that a grouped call reads. Converting the others would be wasted.
struct GroupsInUse {
  core::Array ends{};  ///< Null for all groups.

  /// Never false for a group with rows, however its ends get clamped.
  NYBL_HOST_DEVICE bool contains(std::int64_t group) const {
    if (ends.data == nullptr) return true;
    const auto* end = static_cast<const std::int32_t*>(ends.data) + group * ends.col_stride;
    return *end > (group == 0 ? 0 : *(end - ends.col_stride));
  }
};

/// Some rows of a matrix, which only the device knows.
struct RowList {
  std::int32_t* rows = nullptr;  ///< Null for all of them.
  std::int32_t* count = nullptr;

  /// The row at `index` of the list, or −1.
  NYBL_HOST_DEVICE std::int64_t at(std::int64_t index) const {
    return rows == nullptr ? index : index < *count ? rows[index] : -1;
  }
};

void quantize(const core::Matrix& x, const core::Destination& out, Rounding rounding,
              const Launcher& launcher);
void dequantize(const core::Matrix& q, const core::MutableArray& out, RowList rows, TierGate gate,
                const Launcher& launcher);

/// Packed 16-bit weights are row-major, with rows that start on whole cache lines. The others are
/// as in operands/packed_layout.h and operands/scaled_layout.h.
std::size_t packed_size(const core::Matrix& w);
/// Where such weights lie at `storage`. Quantised ones have a row for each row of packed tiles.
core::Array packed_array(const core::Matrix& w, const void* storage);
/// In every format that has row factors, they follow a group's tiles.
inline std::int64_t row_factors_offset(const core::Array& packed, std::int64_t rows) {
  return packed.row_stride * core::ceil_div(rows, kPackedSide);
}

/// Without `measure_packed`, MXFP4 weights serve only the BF16 tier.
void pack(const core::Matrix& w, void* storage, GroupsInUse groups, TierGate gate,
          const Launcher& launcher);
void unpack(const core::Matrix& packed, const core::Destination& out, const Launcher& launcher);

/// Writes `x.rows` rows of FP16 or FP8, from `first_row` on, as the sum of two BF16 matrices:
/// groups 0 and 1 of `terms`.
void split_into_bf16(const core::Matrix& x, std::int64_t first_row, const core::MutableArray& terms,
                     TierGate gate, const Launcher& launcher);

/// Writes BF16 or MXFP4 rows, whose length is a multiple of 128, as dense BF16 rows in the order of
/// `interleaved_pair`.
void interleave(const core::Matrix& x, void* rows, const Launcher& launcher);

// Those above hand FP8, NVFP4 and INT4 on to these, which have no tiers and so no gate.
void quantize_scaled(const core::Matrix& x, const core::Destination& out, const Launcher& launcher);
void dequantize_scaled(const core::Matrix& q, const core::MutableArray& out,
                       const Launcher& launcher);
void split_scaled(const core::Matrix& x, std::int64_t first_row, const core::MutableArray& terms,
                  const Launcher& launcher);
void pack_scaled(const core::Matrix& w, void* storage, GroupsInUse groups,
                 const Launcher& launcher);
void unpack_scaled(const core::Matrix& packed, const core::Destination& out,
                   const Launcher& launcher);

/// A matrix as one byte an element, times one factor a row.
struct Folded {
  std::uint8_t* values;
  std::int64_t row_bytes;  ///< A multiple of 32.
  float* factors;
};

/// What is known of an MXFP4 matrix's rows; see tier.h.
struct Spans {
  float* factors = nullptr;
  std::int64_t factor_stride = 0;  ///< From one group to the next, like the other strides.
  int* widest = nullptr;           ///< Or null.
  std::int64_t widest_stride = 0;
  std::uint16_t* of_rows = nullptr;  ///< Or null.
  std::int64_t of_rows_stride = 0;
};

/// Those that packed MXFP4 weights keep at `storage`.
Spans packed_spans(const core::Matrix& w, const void* storage);

/// Raises `out.widest`, which starts at 0. Spans up to `enough` may be overstated.
void measure_spans(const core::Matrix& q, const Spans& out, GroupsInUse groups, int enough,
                   const Launcher& launcher);

/// After `pack`.
inline void measure_packed(const core::Matrix& w, void* storage, GroupsInUse groups,
                           const Launcher& launcher) {
  if (w.format != core::Format::mxfp4) return;
  measure_spans(w, packed_spans(w, storage), groups, kInt8Span, launcher);
}

/// Writes the widest span that the groups in use have in either matrix.
void find_widest(const Spans& first, const Spans& second, int groups, GroupsInUse in_use,
                 int* widest, const Launcher& launcher);

/// Which rows of a GEMM of MXFP4 on both sides run as INT8.
struct RowTiers {
  RowList narrow_x;  ///< Empty unless that pays.
  RowList wide_x;    ///< All the others.
  RowList wide_w;    ///< If any x is narrow, these are few.
};

void divide_rows(const Spans& x, int m, const Spans& w, int n, const RowTiers& out,
                 const Launcher& launcher);

/// Overwrites the outputs where `narrow_x`, folded to INT8, meets `wide_w`.
void redo_wide_columns(const core::GemmProblem& problem, const Folded& x, const RowTiers& rows,
                       const Launcher& launcher);

/// Folds the scales into the values without loss: as INT8 if `int8` is open, or else as E4M3.
void fold(const core::Matrix& q, const Spans& spans, const Folded& out, GroupsInUse groups,
          RowList rows, TierGate gate, TierGate int8, const Launcher& launcher);

/// Rounds 16-bit activations, in the order of `folded_k`. Given `pairs`, they are its tokens, and
/// each one's factor goes to its sorted rows, as do its values if it `spreads` them.
void round_to_fp8(const core::Matrix& x, const core::DispatchProblem* pairs, bool spreads,
                  const Folded& out, TierGate gate, const Launcher& launcher);

}  // namespace nybl::hopper
