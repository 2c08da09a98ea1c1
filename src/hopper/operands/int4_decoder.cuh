// Packed INT4. A thread's words are as MXFP4's, with pair p in nibbles p and p + 4. `Int4Layout`
// has the rest of the tile, in which a quad's two rows lie side by side.
#pragma once

#include "hopper/operands/decoder.cuh"

namespace nybl::hopper {

struct Int4Packing {
  static constexpr int kCodeBits = 4;

  static __device__ void put_pair(std::uint32_t* words, int half, int row, int p,
                                  std::uint32_t first, std::uint32_t second) {
    words[2 * half + row] |= (first | second << 16) << 4 * p;
  }

  static __device__ std::uint32_t get_pair(const std::uint32_t* words, int half, int row, int p) {
    const std::uint32_t pair = words[2 * half + row] >> 4 * p;
    return (pair & 0x0F) | (pair >> 12 & 0xF0);
  }

  static __device__ void put_scales(std::byte* tile, const core::Matrix& w, TileThread place) {
    with_own_scale(w, place, [&](int scale, int zero, core::Index at) {
      const core::Index block = core::block_of(w.scaling, clamped(w, at));
      *reinterpret_cast<std::uint16_t*>(tile + scale) =
          core::element<std::uint16_t>(w.scales, block);
      if (w.scaling.has_zeros) tile[zero] = core::element<std::byte>(w.zeros, block);
    });
  }

  static __device__ void get_scales(const std::byte* tile, const core::Matrix& w, TileThread place,
                                    const core::Destination& out) {
    with_own_scale(w, place, [&](int scale, int zero, core::Index at) {
      if (!is_inside(w, at)) return;
      const core::Index block = core::block_of(w.scaling, at);
      core::element<std::uint16_t>(out.scales, block) =
          *reinterpret_cast<const std::uint16_t*>(tile + scale);
      if (w.scaling.has_zeros) core::element<std::byte>(out.zeros, block) = tile[zero];
    });
  }

 private:
  template <class Visit>
  static __device__ void with_own_scale(const core::Matrix& w, TileThread place, Visit visit) {
    const int second_part = Int4Layout::of(w).second_part;
    const int half = place.thread / 2 % 2;
    const int row = place.thread % 2;
    if (half == 1 && second_part == 0) return;
    const int part = kPackedCodeBytes + half * second_part;
    const int index = 2 * place.quad() + row;
    visit(part + 2 * index, part + Int4Layout::kScaleBytes + index, place.at(row, 32 * half));
  }
};

/// The multiplication is the format's own rounding, so it is in the type of the scales. Where that
/// is FP16 and the tensor cores take BF16, each weight becomes two terms.
template <bool kToF16>
class Int4Decoder : public DecoderDefaults {
 public:
  static constexpr bool kGivesF16 = kToF16;
  static constexpr bool kSplits = !kToF16;

  struct Share {
    uint4 codes;
    std::uint32_t scales[2];
    std::uint32_t zeros[2];
  };

  __device__ explicit Int4Decoder(const Int4Layout& layout) : layout_(layout) {}

  /// Without zero points it reads what follows the scales, which spares a branch.
  __device__ Share load_share(const std::byte* tile, unsigned thread) const {
    Share share;
    share.codes = ptx::ld_shared_v4(tile + 16 * thread);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const std::byte* part = tile + kPackedCodeBytes + half * layout_.second_part;
      share.scales[half] = ptx::ld_shared(part + first_of_quad(thread));
      share.zeros[half] = ptx::ld_shared_u16(part + Int4Layout::kScaleBytes + thread / 4 * 2);
    }
    return share;
  }

  __device__ bool has_rare_scale(uint4) const { return kSplits && layout_.has_f16_scales; }

  template <bool>
  __device__ __forceinline__ void decode(Fragment* fragments, const Share& share, int half) const {
    for_each_pair<kToF16>(share, half, [&](int step, int word, std::uint32_t pair) {
      ptx::pin(fragments[step][word] = pair);
    });
  }

  /// Fills two fragments with the first terms, and two with the second.
  __device__ __forceinline__ void decode_split(Fragment* fragments, const Share& share,
                                               int half) const {
    for_each_pair<true>(share, half, [&](int step, int word, std::uint32_t pair) {
      const uint2 low = split(pair), high = split(pair >> 16);
      ptx::pin(fragments[step][word] = __byte_perm(low.x, high.x, 0x7632));
      ptx::pin(fragments[2 + step][word] = __byte_perm(low.y, high.y, 0x7632));
    });
  }

 private:
  template <bool kF16, class Use>
  __device__ __forceinline__ void for_each_pair(const Share& share, int half, Use use) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const std::uint32_t scale = ptx::repeat_half(share.scales[half], row);
#pragma unroll
      for (int p = 0; p < 4; ++p) {
        const std::uint32_t codes = word_of(share.codes, 2 * half + row) >> 4 * p;
        use(p / 2, p % 2 * 2 + row, weights<kF16>(codes, share.zeros[half], row, scale));
      }
    }
  }

  /// Below a float whose last bit is worth 1, an integer needs no conversion.
  template <bool kF16>
  __device__ __forceinline__ std::uint32_t weights(std::uint32_t codes, std::uint32_t zeros,
                                                   int row, std::uint32_t scale) const {
    constexpr std::uint32_t kUnits = kF16 ? 0x64006400U : 0x43004300U;
    constexpr std::uint32_t kBoth = 0x00010001U;
    const std::uint32_t pair = ptx::and_or(codes, 0xF * kBoth, kUnits);
    const std::uint32_t both_rows = ptx::and_or(
        __byte_perm(zeros, 0, 0x4140), layout_.has_zeros ? core::int4::kZeroMask * kBoth : 0,
        kUnits | (layout_.has_zeros ? 0 : core::int4::kSymmetricZero * kBoth));
    const std::uint32_t zero = ptx::repeat_half(both_rows, row);
    return kF16 ? ptx::mul_f16x2(ptx::sub_f16x2(pair, zero), scale)
                : ptx::mul_bf16x2(ptx::sub_bf16x2(pair, zero), scale);
  }

  /// The first term stays below the weight, so that the second is not 0 against an infinite x.
  static __device__ __forceinline__ uint2 split(std::uint32_t f16) {
    const float weight = ptx::cvt_f32_f16(f16);
    const std::uint32_t first = (core::bits_of(weight) - (weight != 0 ? 1 : 0)) & 0xFFFF0000U;
    return {first, core::bits_of(weight - core::float_of(first))};
  }

  const Int4Layout& layout_;
};

}  // namespace nybl::hopper
