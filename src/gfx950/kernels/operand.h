// One side of a tile on its way from memory, through LDS, into registers.
#pragma once

#include "gfx950/kernels/device.h"

namespace nybl::gfx950 {

/// `Rows` rows, whose fragments are dealt in turn to `Waves` waves. An LDS buffer holds one step:
/// the codes, fragment by fragment, and then the scales in their shuffled order.
template <int Rows, int Waves>
class Operand {
  static constexpr int kFragmentBytes = kFragmentRows * kStepBytes;
  static constexpr int kCodeBytes = Rows * kStepBytes;
  static constexpr int kCopyBytes = kLanes * kBlockBytes;
  static constexpr int kCopies = kCodeBytes / kCopyBytes;
  static constexpr int kWaveCopies = ceil_div(kCopies, kWaves);
  static constexpr int kScaleGroups = Rows / kScaleRows;
  static_assert(Rows % kScaleRows == 0 && kScaleGroups <= kWaves && Waves % 2 == 0);

 public:
  static constexpr int kFragments = Rows / kFragmentRows / Waves;
  static constexpr int kBytes = kCodeBytes + kScaleGroups * kScaleGroupBytes;

  Block codes[kFragments];  ///< Of half a step.
  /// Of a whole step: byte 0 for its first half, byte 2 for its second.
  unsigned scales[kFragments];

  /// `position` is this wave's among the `Waves`.
  NYBL_DEVICE Operand(const OperandArguments& source, unsigned first_row, unsigned first_step,
                      unsigned position)
      : position_(position),
        blocks_apart_(source.codes.block_stride != kBlockBytes),
        code_step_(source.codes.step_stride) {
    const unsigned rows = source.rows - first_row;
    code_address_ = source.codes.address + first_step * code_step_ +
                    first_row / kFragmentRows * source.codes.fragment_stride;
    scale_address_ = source.scales.address + uint64_t{first_step} * kScaleGroupBytes +
                     (first_row / kScaleRows + wave()) * source.scales.fragment_stride;
    scale_offset_ = wave() * kScaleRows < rows ? 4 * lane() : kNowhere;

    // A copy fills half a fragment's slots, one for each lane. This inverts `slot`.
    const unsigned own_slot = thread() % (2 * kLanes);
    const unsigned row = blocks_apart_ ? own_slot % kFragmentRows : own_slot / kStepBlocks;
    copied_block_ = blocks_apart_ ? own_slot / kFragmentRows : own_slot % kStepBlocks ^ row / 2;
    const unsigned within = row * static_cast<unsigned>(source.codes.row_stride) +
                            copied_block_ * static_cast<unsigned>(source.codes.block_stride);
    for (int i = 0; i < kWaveCopies; ++i) {
      const unsigned fragment = (i * kWaves + wave()) / 2;
      const unsigned offset =
          fragment * static_cast<unsigned>(source.codes.fragment_stride) + within;
      code_offsets_[i] = fragment * kFragmentRows + row < rows ? offset : kNowhere;
    }
  }

  /// Starts this wave's share of the next step, which has `blocks` blocks if that is under 8.
  /// Codes past the last row or block arrive as zeros.
  NYBL_DEVICE void copy_next_step(LdsByte* buffer, int blocks) {
    for (int i = 0; i < kWaveCopies; ++i) {
      const unsigned copy = i * kWaves + wave();
      if (copy >= kCopies) break;
      copy_to_lds<kBlockBytes>(buffer + copy * kCopyBytes, code_address_,
                               copied_block_ < blocks ? code_offsets_[i] : kNowhere);
    }
    if (wave() < kScaleGroups) {
      copy_to_lds<4>(buffer + kCodeBytes + wave() * kScaleGroupBytes, scale_address_,
                     scale_offset_);
    }
    code_address_ += code_step_;
    scale_address_ += kScaleGroupBytes;
  }

  NYBL_DEVICE void read_codes(LdsByte* buffer, int half) {
    const unsigned own_slot = slot(lane() % kFragmentRows, 4 * half + lane() / kFragmentRows);
    LdsByte* first = buffer + position_ * kFragmentBytes + own_slot * kBlockBytes;
    for (int i = 0; i < kFragments; ++i) codes[i] = lds<Block>(first + i * Waves * kFragmentBytes);
  }

  /// A lane's word holds both halves of two fragments. Blocks past the end of K get scale 0,
  /// because the shuffle's padding may hold anything, and zero times a NaN scale is NaN.
  NYBL_DEVICE void read_scales(LdsByte* buffer, int blocks) {
    const int block = lane() / kFragmentRows;
    const unsigned mask = (block < blocks ? 0xFF : 0) | (block + 4 < blocks ? 0xFF0000 : 0);
    LdsByte* first = buffer + kCodeBytes + position_ / 2 * kScaleGroupBytes + 4 * lane();
    for (int i = 0; i < kFragments; ++i) {
      const unsigned word = lds<unsigned>(first + i * Waves / 2 * kScaleGroupBytes);
      scales[i] = word >> 8 * (position_ % 2) & mask;
    }
  }

 private:
  /// Where a block lies within its fragment in LDS. Lanes copy to neighbouring slots, so the order
  /// follows that in memory. In either order the same block of 16 rows covers every bank once.
  NYBL_DEVICE unsigned slot(unsigned row, unsigned block) const {
    return blocks_apart_ ? block * kFragmentRows + row : row * kStepBlocks + (block ^ row / 2);
  }

  unsigned position_;
  bool blocks_apart_;  ///< As in preshuffled codes, where rows are neighbours instead.
  int64_t code_step_;
  uint64_t code_address_;
  uint64_t scale_address_;
  unsigned code_offsets_[kWaveCopies];
  unsigned scale_offset_;
  int copied_block_;
};

}  // namespace nybl::gfx950
