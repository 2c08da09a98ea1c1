// What the main loop does in its slots, for each type of x.
#pragma once

#include "gfx950/kernels/operand.h"
#include "gfx950/tiles.h"

namespace nybl::gfx950 {

/// A tile, and this wave's place in it.
template <int TileM, int TileN, bool Floats>
struct TileShape {
  static_assert(fits_waves(TileM, TileN, Floats));
  static constexpr WaveGrid kGrid = wave_grid(TileM, TileN, Floats);
  static constexpr int kTileK = tile_k(Floats);
  /// The waves that share a slice of K, and so their buffers.
  static constexpr int kTeam = kGrid.m * kGrid.n;
  using M = Side<TileM, kGrid.m>;
  using N = Side<TileN, kGrid.n>;
  /// w is the MFMA's first operand, so that a lane's four sums are neighbours in the output.
  using Sums = Quad[M::kFragments][N::kFragments];

  NYBL_DEVICE static unsigned wave_m() { return wave() % kTeam / kGrid.n; }
  NYBL_DEVICE static unsigned wave_n() { return wave() % kGrid.n; }
  NYBL_DEVICE static unsigned wave_k() { return wave() / kTeam; }
};

/// `read<Half>` takes half a step from LDS and makes it ready, and `multiply<Half>` then works on
/// registers alone. `read<1>` must not touch w's buffer, which is already being filled again.
template <class P>
concept Product = requires(P product, LdsByte* buffer, int k, typename P::Shape::Sums& sums) {
  product.x.copy_next_step(buffer, k);
  product.w.copy_next_step(buffer, k);
  product.template read<0>(buffer, buffer, k);
  product.template multiply<0>(sums);
};

template <int TileM, int TileN>
struct Fp4Product {
  using Shape = TileShape<TileM, TileN, false>;
  using M = Shape::M;
  using N = Shape::N;

  static constexpr bool kShuffled = needs_shuffled_scales(TileM, TileN, false);
  template <class Side>
  using Scales = Choose<kShuffled, ShuffledScales<Side>, ByteScales<Side, kStepBlocks>>::Type;
  using X = Mxfp4Operand<M, Scales<M>, Shape::kTeam>;
  using W = Mxfp4Operand<N, Scales<N>, Shape::kTeam>;

  X x;
  W w;

  template <int Half>
  NYBL_DEVICE void read(LdsByte* x_buffer, LdsByte* w_buffer, int k) {
    x.read_codes(x_buffer, Half);
    if constexpr (Half == 0) {
      w.read_codes(w_buffer, 0);
      w.read_codes(w_buffer, 1);
      x.read_scales(x_buffer);
      w.read_scales(w_buffer);
    }
    if constexpr (Half == 0 && kShuffled) {
      if (k < kStepElements) [[unlikely]] {
        keep_branch();
        x.clip_scales(k);
        w.clip_scales(k);
      }
    }
  }

  template <int Half>
  NYBL_DEVICE void multiply(Shape::Sums& sums) const {
    unroll<M::kFragments>([&]<int I> {
      unroll<N::kFragments>([&]<int J> {
        sums[I][J] = mfma_fp4<W::scale_byte(J, Half), X::scale_byte(I, Half)>(
            w.codes[Half][J], w.scales(J, Half), x.codes[Half][I], x.scales(I, Half), sums[I][J]);
      });
    });
  }
};

/// Weights are decoded to BF16, which holds every one exactly. FP16 would not, so FP16 activations
/// become the sum of two BF16 terms instead.
template <int TileM, int TileN, FloatType Type>
struct FloatProduct {
  using Shape = TileShape<TileM, TileN, true>;
  using M = Shape::M;
  using N = Shape::N;
  using X = FloatOperand<M, Shape::kTeam>;
  using W = Mxfp4Operand<N, ByteScales<N, kHalfBlocks>, Shape::kTeam>;
  static constexpr int kTerms = Type == FloatType::f16 ? 2 : 1;
  static constexpr int kWords = 2;  ///< Half a step is two of the four words of each lane's block.

  X x;
  W w;
  Block terms[kWords][kTerms][M::kFragments];
  Block weights[kWords][N::kFragments];

  template <int Half>
  NYBL_DEVICE void read(LdsByte* x_buffer, LdsByte* w_buffer, int /*k*/) {
    if constexpr (Half == 0) {
      w.read_codes(w_buffer, 0);
      w.read_scales(w_buffer);
    }
    for (int word = 0; word < kWords; ++word) {
      x.read(x_buffer, kWords * Half + word, terms[word][0]);
    }
    for (int word = 0; word < kWords; ++word) {
      for (int j = 0; j < N::kFragments; ++j) {
        weights[word][j] = decode_to_bf16(w.codes[0][j][kWords * Half + word], w.scales(j, 0));
      }
      if constexpr (kTerms == 2) {
        for (int i = 0; i < M::kFragments; ++i) split(terms[word][0][i], terms[word][1][i]);
      }
    }
  }

  template <int Half>
  NYBL_DEVICE void multiply(Shape::Sums& sums) const {
    unroll<kWords * kTerms>([&]<int Pass> {
      for (int i = 0; i < M::kFragments; ++i) {
        for (int j = 0; j < N::kFragments; ++j) {
          sums[i][j] = mfma_bf16(weights[Pass / kTerms][j], terms[Pass / kTerms][Pass % kTerms][i],
                                 sums[i][j]);
        }
      }
    });
  }

  /// `high` comes as FP16, and keeps its first 8 bits as BF16. `low` gets the other 3.
  NYBL_DEVICE static void split(Block& high, Block& low) {
    using Floats = Vector<float, kWordElements>;
    using Bf16s = Vector<__bf16, kWordElements>;
    const Floats values = __builtin_convertvector(bit_cast<Vector<_Float16, 8>>(high), Floats);
    const Bf16s rounded = __builtin_convertvector(values, Bf16s);
    // Inf − Inf is NaN, which `max` replaces with the least that any other rest can be.
    const Floats rest =
        __builtin_elementwise_max(values - __builtin_convertvector(rounded, Floats), Floats(-128));
    high = bit_cast<Block>(rounded);
    low = bit_cast<Block>(__builtin_convertvector(rest, Bf16s));
  }
};

}  // namespace nybl::gfx950
