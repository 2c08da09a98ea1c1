// From FP32 sums to the caller's output: bias, rounding, strides and edges.
#pragma once

#include "gfx950/kernels/elements.h"
#include "gfx950/tiles.h"

namespace nybl::gfx950 {

/// Writes columns `col` to `col + 3`, as far as they exist, of any row.
class QuadWriter {
 public:
  NYBL_DEVICE QuadWriter(const OutputArguments& out, unsigned col)
      : out_(out), address_(out.address + col * out.col_stride), present_(out.cols - col) {
    if (out.bias == 0) return;
    with_type(out.bias_type, [&]<class T> {
      const Run<T, kQuad> run{out.bias + col * out.bias_stride, out.bias_stride, present_};
      bias_ = run.template load<float>();
    });
  }

  NYBL_DEVICE void write(unsigned row, Quad sums) const {
    with_type(out_.type, [&]<class T> {
      const Run<T, kQuad> run{address_ + row * out_.row_stride, out_.col_stride, present_};
      run.store(sums + bias_);
    });
  }

 private:
  OutputArguments out_;
  uint64_t address_;
  int present_;
  Quad bias_ = -0.0F;  // Adding it changes nothing, so the compiler may leave that out.
};

/// The epilogue of the tile whose first element is `corner`.
template <class Shape>
class TileWriter {
  using M = Shape::M;
  using N = Shape::N;
  using Sums = Shape::Sums;
  static constexpr WaveGrid kGrid = Shape::kGrid;

  // A band is one fragment of each wave along M.
  static constexpr int kBandRows = kGrid.m * kFragmentRows;
  static constexpr int kRowQuads = N::kRows / kQuad;
  static constexpr int kPitch = (kRowQuads + 1) * sizeof(Quad);  // Padded against bank conflicts.
  static constexpr int kBandBytes = kBandRows * kPitch;

 public:
  static constexpr int kLdsBytes = kGrid.k * kBandBytes;

  NYBL_DEVICE TileWriter(const OutputArguments& out, Position corner)
      : out_(out), corner_(corner) {}

  NYBL_DEVICE void write(Sums& sums, LdsByte* memory) {
    if constexpr (kGrid.k == 1) {
      add_bias(sums);
      out_.bias = 0;  // Where waves split K, it is added once, after their slices.
      if (is_inner()) return with_type(out_.type, [&]<class T> { write_from_registers<T>(sums); });
    }
    write_through_lds(sums, memory);
  }

 private:
  /// Whether the tile has no edge, and its rows take 16-byte stores.
  NYBL_DEVICE bool is_inner() const {
    return corner_.row + M::kRows <= out_.rows && corner_.col + N::kRows <= out_.cols &&
           out_.col_stride == (out_.type == FloatType::f32 ? 4 : 2) &&
           (out_.address | out_.row_stride) % sizeof(Block) == 0;
  }

  NYBL_DEVICE static unsigned first_row(unsigned i) { return M::first_row(Shape::wave_m(), i); }
  NYBL_DEVICE static unsigned first_col(unsigned j) { return N::first_row(Shape::wave_n(), j); }
  NYBL_DEVICE static unsigned lane_row() { return lane() % kFragmentRows; }
  NYBL_DEVICE static unsigned lane_quad() { return lane() / kFragmentRows; }

  NYBL_DEVICE void add_bias(Sums& sums) const {
    Quad bias[N::kFragments] = {};
    if (out_.bias != 0) {
      with_type(out_.bias_type, [&]<class T> {
        unroll<N::kFragments * kQuad>([&]<int I> {
          const unsigned col = corner_.col + first_col(I / kQuad) + lane_quad() * kQuad + I % kQuad;
          bias[I / kQuad][I % kQuad] =
              global<T>(out_.bias + min<unsigned>(col, out_.cols - 1) * out_.bias_stride);
        });
      });
    }
    for (auto& row : sums) {
      for (int j = 0; j < N::kFragments; ++j) row[j] += bias[j];
    }
  }

  template <class T>
  NYBL_DEVICE void write_from_registers(const Sums& sums) const {
    const auto locate = [&](unsigned row, unsigned col) {
      return out_.address + (corner_.row + row + lane_row()) * out_.row_stride +
             uint64_t{corner_.col + col} * sizeof(T);
    };
    constexpr int kFragmentBytes = kFragmentRows * sizeof(T);
    // After `join`, a lane has 8 columns of the first fragment if `odd` is 0, else of the second.
    const unsigned odd = lane_quad() % 2;
    const unsigned col = (sizeof(T) == 4 ? lane_quad() : lane_quad() - odd) * kQuad;
    constexpr int kLast = N::kFragments - 1;

#pragma unroll
    for (int i = 0; i < M::kFragments; ++i) {
      const uint64_t first = locate(first_row(i), first_col(0) + col);
      if constexpr (sizeof(T) == 4) {
        for (int j = 0; j < N::kPaired; ++j) global<Quad>(first + j * kFragmentBytes) = sums[i][j];
        if (N::kPaired == kLast) {
          global<Quad>(locate(first_row(i), first_col(kLast) + col)) = sums[i][kLast];
        }
      } else {
        for (int j = 0; j < N::kPaired; j += 2) {
          global<Block>(first + odd * kFragmentBytes + j * kFragmentBytes) =
              join<T>(sums[i][j], sums[i][j + 1]);
        }
        if (N::kPaired == kLast && i % 2 == 1) {  // With no neighbour beside it, the one above.
          global<Block>(locate(first_row(i - 1 + odd), first_col(kLast) + col)) =
              join<T>(sums[i - 1][kLast], sums[i][kLast]);
        }
      }
    }
    static_assert(N::kFragments % 2 == 0 || M::kFragments % 2 == 0);
  }

  /// Rounds two fragments' sums, and trades them so that each lane has 16 bytes of one.
  template <class T>
  NYBL_DEVICE static Block join(Quad first, Quad second) {
    const auto a = bit_cast<Pair>(__builtin_convertvector(first, Vector<T, kQuad>));
    const auto b = bit_cast<Pair>(__builtin_convertvector(second, Vector<T, kQuad>));
    const Pair low = permlane16_swap(a[0], b[0]);
    const Pair high = permlane16_swap(a[1], b[1]);
    return {low[0], high[0], low[1], high[1]};
  }

  /// A band at a time, so that a wave stores along a row. Slices of K are added on the way, in the
  /// order of `nybl_reduce`.
  NYBL_DEVICE void write_through_lds(const Sums& sums, LdsByte* memory) const {
    constexpr int kRowsAtOnce = kThreads / kRowQuads;
    LdsByte* own_sums = memory + Shape::wave_k() * kBandBytes +
                        (Shape::wave_m() * kFragmentRows + lane_row()) * kPitch +
                        lane_quad() * sizeof(Quad);
    const unsigned quad = thread() % kRowQuads;
    const unsigned first = thread() < kRowsAtOnce * kRowQuads ? thread() / kRowQuads : kBandRows;
    const QuadWriter writer(out_, corner_.col + quad * kQuad);

#pragma unroll
    for (int i = 0; i < M::kFragments; ++i) {
      barrier();
      for (int j = 0; j < N::kFragments; ++j) {
        lds<Quad>(own_sums + first_col(j) * sizeof(float)) = sums[i][j];
      }
      wait_for_lds();
      barrier();
#pragma nounroll
      for (unsigned r = first; r < kBandRows; r += kRowsAtOnce) {
        const unsigned row = corner_.row + M::first_row(r / kFragmentRows, i) + r % kFragmentRows;
        if (row >= out_.rows) break;
        LdsByte* parts = memory + r * kPitch + quad * sizeof(Quad);
        Quad total = lds<Quad>(parts);
        for (int k = 1; k < kGrid.k; ++k) total += lds<Quad>(parts + k * kBandBytes);
        writer.write(row, total);
      }
      wait_for_lds();
    }
  }

  OutputArguments out_;
  Position corner_;
};

}  // namespace nybl::gfx950
