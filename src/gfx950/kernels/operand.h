// One side of a tile on its way from memory, through LDS, into registers.
#pragma once

#include "gfx950/kernels/copy.h"

namespace nybl::gfx950 {

/// Its buffer has the scales first, within reach of ds_read's offsets, and then the codes.
/// `k` counts the elements from the step in question to the end.
template <class Side, class Scales, int Team>
class Mxfp4Operand {
  using CodeCopier = Copier<Values<Side, Scales::kBlocks, kBlockElements>, Team>;
  using ScaleCopier = Copier<Scales, Team>;

 public:
  static constexpr int kCopies = CodeCopier::kCopies + ScaleCopier::kCopies;
  static constexpr int kBytes = CodeCopier::kBytes + ScaleCopier::kBytes;

  /// For each four blocks, lane l has block l / 16 of row l % 16.
  Block codes[Scales::kBlocks / kHalfBlocks][Side::kFragments];

  /// `wave` is this one's place along the side.
  NYBL_DEVICE Mxfp4Operand(const OperandArguments& source, Origin origin, unsigned wave)
      : codes_(source.values, source.rows, origin),
        scales_(source.scales, source.rows, origin),
        wave_(wave) {}

  NYBL_DEVICE void copy_next_step(LdsByte* buffer, int k) {
    if (k < Scales::kBlocks * kBlockElements) [[unlikely]] {
      keep_branch();
      codes_.clip(k);
      scales_.clip(k);
    }
    codes_.copy_next_step(buffer + ScaleCopier::kBytes);
    scales_.copy_next_step(buffer);
  }

  NYBL_DEVICE void read_codes(LdsByte* buffer, int half) {
    codes_.region.read(buffer + ScaleCopier::kBytes, wave_,
                       half * kHalfBlocks + lane() / kFragmentRows, codes[half]);
  }

  NYBL_DEVICE void read_scales(LdsByte* buffer) { scales_.region.read(buffer, wave_); }
  NYBL_DEVICE void clip_scales(int k) { scales_.region.clip(k); }

  NYBL_DEVICE unsigned scales(int fragment, int half) const {
    return scales_.region.word(fragment, half);
  }
  static constexpr int scale_byte(int fragment, int half) { return Scales::byte(fragment, half); }

 private:
  CodeCopier codes_;
  ScaleCopier scales_;
  unsigned wave_;
};

/// 16-bit floats, as many of them a step as four blocks of codes have.
template <class Side, int Team>
class FloatOperand {
  static constexpr int kElements = kHalfBlocks * kBlockElements;
  using FloatCopier = Copier<Values<Side, kElements / kWordElements, kWordElements>, Team>;

 public:
  static constexpr int kCopies = FloatCopier::kCopies;
  static constexpr int kBytes = FloatCopier::kBytes;

  NYBL_DEVICE FloatOperand(const OperandArguments& source, Origin origin, unsigned wave)
      : floats_(source.values, source.rows, origin), wave_(wave) {}

  NYBL_DEVICE void copy_next_step(LdsByte* buffer, int k) {
    if (k < kElements) [[unlikely]] {
      keep_branch();
      floats_.clip(k);
    }
    floats_.copy_next_step(buffer);
  }

  /// The floats that meet `word` of this lane's block of codes.
  NYBL_DEVICE void read(LdsByte* buffer, int word, Block (&values)[Side::kFragments]) const {
    constexpr int kBlockWords = kBlockElements / kWordElements;
    floats_.region.read(buffer, wave_, lane() / kFragmentRows * kBlockWords + word, values);
  }

 private:
  FloatCopier floats_;
  unsigned wave_;
};

}  // namespace nybl::gfx950
