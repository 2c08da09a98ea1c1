// Kernels that turn a matrix from one form into another.
#pragma once

#include "hopper/convert/tier.h"
#include "hopper/launch/launcher.h"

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

/// Packed 16-bit weights are row-major, with rows that start on whole cache lines. The others are
/// as in operands/packed_layout.h and operands/scaled_layout.h.
std::size_t packed_size(const core::Matrix& w);
/// Where such weights lie at `storage`. Quantised ones have a row for each row of packed tiles.
core::Array packed_array(const core::Matrix& w, const void* storage);

void pack(const core::Matrix& w, void* storage, GroupsInUse groups, TierGate gate,
          const Launcher& launcher);
void unpack(const core::Matrix& packed, const core::Destination& out, const Launcher& launcher);

/// Writes `x.rows` rows of FP16 or FP8, from `first_row` on, as the sum of two BF16 matrices:
/// groups 0 and 1 of `terms`.
void split_into_bf16(const core::Matrix& x, std::int64_t first_row, const core::MutableArray& terms,
                     TierGate gate, const Launcher& launcher);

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
