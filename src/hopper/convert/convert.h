// Kernels that turn a matrix from one form into another.
#pragma once

#include "hopper/runtime.h"
#include "hopper/tier.h"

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

void quantize(const core::Matrix& x, const core::Destination& out, Rounding rounding,
              const Launcher& launcher);
void dequantize(const core::Matrix& q, const core::MutableArray& out, TierGate gate,
                const Launcher& launcher);

/// See packed_layout.h.
void pack_mxfp4(const core::Matrix& w, void* patches, GroupsInUse groups, TierGate gate,
                const Launcher& launcher);
void unpack_mxfp4(const core::Matrix& packed, const core::Destination& out,
                  const Launcher& launcher);

void copy_16_bit(const core::Matrix& from, const core::MutableArray& to, const Launcher& launcher);

/// Writes an FP16 matrix as the exact sum of two BF16 ones, groups 0 and 1 of `terms`.
void split_into_bf16(const core::Matrix& x, const core::MutableArray& terms, TierGate gate,
                     const Launcher& launcher);

/// A matrix as one byte an element, times one factor a row.
struct Folded {
  std::uint8_t* values;
  std::int64_t row_bytes;  ///< A multiple of 32.
  float* factors;
};

/// How far a block's scale may lie below its row's largest, for each type to hold its values.
inline constexpr int kInt8Span = 3;
inline constexpr int kFp8Span = 14;

/// The narrowest and widest 8-bit tiers that a call may use. BF16 is always there behind them.
struct TierRange {
  Tier first;
  Tier last;
  int fp8_span = kFp8Span;
};

/// Raises `*found`, which starts at 0, to the tier that `q` needs, and notes its rows' factors.
void find_tier(const core::Matrix& q, const Folded& out, GroupsInUse groups, TierRange range,
               Tier* found, const Launcher& launcher);

/// Folds the scales into the values without loss, in the tier that was found.
void fold(const core::Matrix& q, const Folded& out, GroupsInUse groups, const Tier* found,
          const Launcher& launcher);

/// Rounds 16-bit activations, for weights that `fold_word` folds.
void round_to_fp8(const core::Matrix& x, const Folded& out, TierGate gate,
                  const Launcher& launcher);

}  // namespace nybl::hopper
