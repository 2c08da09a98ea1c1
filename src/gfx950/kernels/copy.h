// From memory into LDS: what a step of an operand looks like there, and the copies that bring it.
#pragma once

#include "gfx950/kernels/device.h"

namespace nybl::gfx950 {

/// One side of a tile, whose fragments `Waves` waves share out.
template <int Rows, int Waves>
struct Side {
  static constexpr int kRows = Rows;
  static constexpr int kWaves = Waves;
  static constexpr int kFragments = Rows / kFragmentRows / Waves;  ///< Of each wave.
  static constexpr int kPaired = kFragments / 2 * 2;

  /// Where fragment `i` of a wave lies in the tile. A wave gets whole pairs, which share their
  /// words of scales and their 16-byte stores. The fragments that are left over come after all
  /// pairs.
  NYBL_DEVICE static unsigned first_row(unsigned wave, unsigned i) {
    return kFragmentRows * (i < kPaired ? wave * kPaired + i : Waves * kPaired + wave);
  }

  /// In LDS each wave's fragments are neighbours.
  NYBL_DEVICE static unsigned first_row(unsigned index) {
    if (kPaired == kFragments) return index * kFragmentRows;
    return first_row(index / kFragments, index % kFragments);
  }
};

struct Cell {
  unsigned row;
  unsigned block;
};

/// An array of `kSlots` slots in LDS that holds one step of `kBlocks` blocks, each for
/// `kBlockElements` of K. A slot gets `kCopyBytes` from the `cell` that belongs there.
template <class R>
concept Region = requires(const R region, unsigned slot) {
  R::kSlots + R::kCopyBytes + R::kBlocks + R::kBlockElements;
  Cell{region.cell(slot)};
};

/// Blocks of 16 bytes, fragment by fragment.
template <class Side, int Blocks, int BlockElements>
class Values {
  static constexpr int kFragmentSlots = kFragmentRows * Blocks;

 public:
  static constexpr int kSlots = Side::kRows * Blocks;
  static constexpr int kCopyBytes = kBlockBytes;
  static constexpr int kBlocks = Blocks;
  static constexpr int kBlockElements = BlockElements;

  /// Lanes copy to neighbouring slots, so the order within a fragment follows that in memory.
  NYBL_DEVICE explicit Values(const Layout& layout)
      : is_preshuffled_(BlockElements != kWordElements && layout.block_stride != kBlockBytes) {}

  NYBL_DEVICE Cell cell(unsigned slot) const {
    const unsigned first = Side::first_row(slot / kFragmentSlots);
    const unsigned within = slot % kFragmentSlots;
    if (is_preshuffled_) return {first + within % kFragmentRows, within / kFragmentRows};
    return {first + within / Blocks, within % Blocks ^ swizzle(within / Blocks)};
  }

  /// Gives this lane `block` of its row of each of the wave's fragments.
  NYBL_DEVICE void read(LdsByte* buffer, unsigned wave, unsigned block,
                        Block (&values)[Side::kFragments]) const {
    const unsigned row = lane() % kFragmentRows;
    const unsigned slot =
        is_preshuffled_ ? block * kFragmentRows + row : row * Blocks + (block ^ swizzle(row));
    LdsByte* first = buffer + (wave * Side::kFragments * kFragmentSlots + slot) * kBlockBytes;
    for (int i = 0; i < Side::kFragments; ++i) {
      values[i] = lds<Block>(first + i * kFragmentSlots * kBlockBytes);
    }
  }

 private:
  /// ds_read_b128 serves rows 4 to 11 of one run of 16 lanes together with the other rows of the
  /// next or the previous run. These make each such phase cover the 64 banks once.
  NYBL_DEVICE static unsigned swizzle(unsigned row) {
    static_assert(Blocks == 4 || Blocks == 8 || Blocks == 16);
    return Blocks == 4 ? row / 8 * 2 : Blocks == 8 ? row / 2 : row ^ (row & 4) * 2;
  }

  bool is_preshuffled_;
};

/// Scales in aiter's shuffled order, a word at a time. A lane's word has its scales for both halves
/// of a step and both fragments of a pair, and the MFMA picks the byte.
template <class Side>
class ShuffledScales {
  static constexpr int kPairs = Side::kPaired / 2;
  static constexpr int kPairBytes = 4 * kLanes;

 public:
  static constexpr int kSlots = Side::kRows / kPairRows * kLanes;
  static constexpr int kCopyBytes = 4;
  static constexpr int kBlocks = kStepBlocks;
  static constexpr int kBlockElements = gfx950::kBlockElements;

  NYBL_DEVICE explicit ShuffledScales(const Layout& /*layout*/) {}

  NYBL_DEVICE static Cell cell(unsigned slot) {
    return {slot / kLanes * kPairRows + slot % kFragmentRows, slot % kLanes / kFragmentRows};
  }

  NYBL_DEVICE void read(LdsByte* buffer, unsigned wave) {
    LdsByte* first = buffer + wave * kPairs * kPairBytes + 4 * lane();
    for (int i = 0; i < kPairs; ++i) words_[i] = lds<unsigned>(first + i * kPairBytes);
    if constexpr (Side::kFragments % 2 != 0) {
      const unsigned pair = Side::kWaves * kPairs + wave / 2;
      words_[kPairs] = lds<unsigned>(buffer + pair * kPairBytes + 4 * lane()) >> wave % 2 * 8;
    }
  }

  /// Past `k` elements the shuffle's padding may hold NaN, which even codes of zero would not
  /// cancel. The copy has left out the words whose first half is past them too.
  NYBL_DEVICE void clip(int k) {
    const int second_half = (kHalfBlocks + lane() / kFragmentRows) * kBlockElements;
    for (unsigned& word : words_) word &= second_half < k ? ~0U : 0xFFFF;
  }

  NYBL_DEVICE unsigned word(int fragment, int /*half*/) const { return words_[fragment / 2]; }
  static constexpr int byte(int fragment, int half) { return fragment % 2 + 2 * half; }

 private:
  unsigned words_[ceil_div(Side::kFragments, 2)];
};

/// Scales in any layout, a byte at a time. That takes four times the copies, but no relayout.
template <class Side, int Blocks>
class ByteScales {
  static constexpr int kHalves = Blocks / kHalfBlocks;

 public:
  static constexpr int kSlots = Side::kRows * Blocks;
  static constexpr int kCopyBytes = 1;
  static constexpr int kBlocks = Blocks;
  static constexpr int kBlockElements = gfx950::kBlockElements;

  NYBL_DEVICE explicit ByteScales(const Layout& /*layout*/) {}

  NYBL_DEVICE static Cell cell(unsigned slot) {
    return {Side::first_row(slot / (kFragmentRows * Blocks)) + slot % kFragmentRows,
            slot / kFragmentRows % Blocks};
  }

  NYBL_DEVICE void read(LdsByte* buffer, unsigned wave) {
    LdsByte* first = buffer + 4 * (wave * kWords * kLanes + lane());
    for (int i = 0; i < kWords; ++i) words_[i] = lds<unsigned>(first + 4 * i * kLanes);
  }

  NYBL_DEVICE unsigned word(int fragment, int half) const {
    return words_[fragment * kHalves + half];
  }
  static constexpr int byte(int /*fragment*/, int /*half*/) { return 0; }

 private:
  static constexpr int kWords = Side::kFragments * kHalves;
  unsigned words_[kWords];
};

/// Where a tile's operand starts.
struct Origin {
  unsigned row;
  unsigned step;  ///< Of 256 elements.
};

/// Fills a region, step after step, together with the other waves of a team. Each wave issues
/// `kCopies` copies, however few slots there are, so that all can wait by one count.
template <Region R, int Team>
class Copier {
  static constexpr int kSlotBytes = max(R::kCopyBytes, 4);

 public:
  static constexpr int kCopies = ceil_div(R::kSlots, Team* kLanes);
  static constexpr int kBytes = kCopies * Team * kLanes * kSlotBytes;

  R region;

  NYBL_DEVICE Copier(const Layout& layout, unsigned rows, Origin origin)
      : region(layout),
        own_slots_(opaque(wave() % Team * kLanes * kSlotBytes)),
        source_(descriptor_at(layout.address + layout.offset(origin.row, 0) +
                              origin.step * layout.offset(0, kStepElements / R::kBlockElements))),
        advance_(layout.offset(0, R::kBlocks)),
        step_stride_(layout.step_stride) {
    for (int i = 0; i < kCopies; ++i) {
      const unsigned slot = i * Team * kLanes + thread() % (Team * kLanes);
      const Cell cell = region.cell(slot);
      const bool exists = slot < R::kSlots && cell.row < rows - origin.row;
      offsets_[i] = exists ? layout.offset<unsigned>(cell.row, cell.block) : kNowhere;
      first_elements_[i] = cell.block * R::kBlockElements;
    }
  }

  /// From now on, blocks past `k` elements arrive as zeros, as rows past the last always do.
  NYBL_DEVICE void clip(int k) {
    for (int i = 0; i < kCopies; ++i) offsets_[i] = first_elements_[i] < k ? offsets_[i] : kNowhere;
  }

  NYBL_DEVICE void copy_next_step(LdsByte* buffer) {
    for (int i = 0; i < kCopies; ++i) {
      copy_to_lds<R::kCopyBytes>(buffer + own_slots_ + i * Team * kLanes * kSlotBytes, source_,
                                 offsets_[i]);
    }
    source_[0] += advance_;
    source_ = opaque(source_);
    if constexpr (R::kBlocks == kHalfBlocks) advance_ = step_stride_ - advance_;
  }

 private:
  unsigned own_slots_;
  Descriptor source_;
  int64_t advance_;
  int64_t step_stride_;
  unsigned offsets_[kCopies];
  int first_elements_[kCopies];
};

}  // namespace nybl::gfx950
