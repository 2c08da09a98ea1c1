// The 8-wave ping-pong GEMM. docs/gfx950.md draws its schedule and shows why it cannot race.

#include "gfx950/kernels/device.h"
#include "gfx950/kernels/operand.h"
#include "gfx950/kernels/output.h"

namespace nybl::gfx950 {
namespace {

struct Corner {
  unsigned row;
  unsigned col;
};

template <int TileM, int TileN>
class Tile {
  static_assert(fits_waves(TileM, TileN));
  static constexpr WaveGrid kGrid = wave_grid(TileM);
  using X = Operand<TileM, kGrid.m>;
  using W = Operand<TileN, kGrid.n>;
  static constexpr int kBufferBytes = X::kBytes + W::kBytes;

 public:
  static constexpr int kLdsBytes = 2 * kBufferBytes;

  NYBL_DEVICE Tile(const GemmArguments& args, Corner corner, unsigned first_step)
      : x_(args.x, corner.row, first_step, wave_m()),
        w_(args.w, corner.col, first_step, wave_n()) {}

  /// Sums over `blocks` blocks of K, at least one.
  NYBL_DEVICE void accumulate(LdsByte* memory, int blocks) {
    const bool trailing = wave() >= kWaves / 2;
    copy_next_step(memory, blocks);
    wait_for_copies();
    barrier();

    if (trailing) barrier();  // From here on, one half multiplies while the other loads.
    unsigned current = 0;
    do {
      const unsigned next = kBufferBytes - current;
      step(memory + current, memory + next, blocks);
      current = next;
      blocks -= kStepBlocks;
    } while (blocks > 0);
    if (!trailing) barrier();
  }

  /// The sums pass through LDS, a band of rows at a time, so that a wave stores along a row.
  NYBL_DEVICE void store(LdsByte* memory, const OutputArguments& out, Corner corner) const {
    constexpr int kBandRows = kGrid.m * kFragmentRows;
    constexpr int kRowQuads = TileN / kQuad;
    constexpr int kPitch = (kRowQuads + 1) * sizeof(Quad);  // Padded against bank conflicts.
    constexpr int kRowsAtOnce = kThreads / kRowQuads;
    static_assert(kBandRows * kPitch <= kLdsBytes);

    LdsByte* own_sums = memory + (wave_m() * kFragmentRows + lane() % kFragmentRows) * kPitch +
                        (wave_n() * kFragmentRows / kQuad + lane() / kFragmentRows) * sizeof(Quad);
    const unsigned quad = thread() % kRowQuads;
    const unsigned first_row =
        thread() < kRowsAtOnce * kRowQuads ? thread() / kRowQuads : kBandRows;
    const QuadWriter writer(out, corner.col + quad * kQuad);

#pragma unroll
    for (int i = 0; i < X::kFragments; ++i) {
      for (int j = 0; j < W::kFragments; ++j) {
        lds<Quad>(own_sums + j * kGrid.n * kFragmentRows * sizeof(float)) = sums_[i][j];
      }
      wait_for_lds();
      barrier();
      const unsigned band = corner.row + i * kBandRows;
#pragma nounroll
      for (unsigned row = first_row; row < kBandRows && band + row < out.rows; row += kRowsAtOnce) {
        writer.write(band + row, lds<Quad>(memory + row * kPitch + quad * sizeof(Quad)));
      }
      wait_for_lds();
      barrier();
    }
  }

 private:
  NYBL_DEVICE static unsigned wave_m() { return wave() / kGrid.n; }
  NYBL_DEVICE static unsigned wave_n() { return wave() % kGrid.n; }

  /// Without `__restrict` the compiler would wait for the copies before the first read.
  NYBL_DEVICE void step(LdsByte* __restrict current, LdsByte* __restrict next, int blocks) {
    if (blocks > kStepBlocks) copy_next_step(next, blocks - kStepBlocks);
    x_.read_scales(current, blocks);
    w_.read_scales(current + X::kBytes, blocks);
    read_codes(current, 0);
    barrier();

    multiply<0>();
    barrier();

    read_codes(current, 1);
    wait_for_copies();
    barrier();

    // The double barrier: the other half is one barrier behind, so only the second one after our
    // wait tells us that its copies have landed too. Multiplying from registers fills the gap.
    multiply<1>();
    barrier();
  }

  NYBL_DEVICE void copy_next_step(LdsByte* buffer, int blocks) {
    x_.copy_next_step(buffer, blocks);
    w_.copy_next_step(buffer + X::kBytes, blocks);
  }

  NYBL_DEVICE void read_codes(LdsByte* buffer, int half) {
    x_.read_codes(buffer, half);
    w_.read_codes(buffer + X::kBytes, half);
    wait_for_lds();
  }

  /// With w as the first operand, a lane's four sums are neighbours in the output.
  template <int Half>
  NYBL_DEVICE void multiply() {
    __builtin_amdgcn_s_setprio(1);
    for (int i = 0; i < X::kFragments; ++i) {
      for (int j = 0; j < W::kFragments; ++j) {
        sums_[i][j] =
            mfma<2 * Half>(w_.codes[j], w_.scales[j], x_.codes[i], x_.scales[i], sums_[i][j]);
      }
    }
    __builtin_amdgcn_s_setprio(0);
  }

  X x_;
  W w_;
  Quad sums_[X::kFragments][W::kFragments] = {};
};

/// Workgroups go down a few rows of tiles before they go across, so that those that run together
/// share both operands in the cache.
template <int TileM, int TileN>
NYBL_DEVICE Corner own_corner(const OutputArguments& out) {
  constexpr unsigned kStripRows = 8;
  const unsigned strip_tiles = kStripRows * ceil_div(out.cols, TileN);
  const unsigned first = workgroup_x() / strip_tiles * kStripRows;
  const unsigned within = workgroup_x() % strip_tiles;
  const unsigned height = min(kStripRows, ceil_div(out.rows, TileM) - first);
  return {(first + within % height) * TileM, within / height * TileN};
}

template <int TileM, int TileN>
NYBL_DEVICE void gemm(const GemmArguments& args) {
  [[clang::loader_uninitialized]] alignas(16) static LdsByte memory[Tile<TileM, TileN>::kLdsBytes];
  const Corner corner = own_corner<TileM, TileN>(args.out);
  const unsigned first_step = workgroup_y() * args.slice_steps;
  const int blocks = min(args.blocks - first_step * kStepBlocks, args.slice_steps * kStepBlocks);

  Tile<TileM, TileN> tile(args, corner, first_step);
  if (blocks > 0) tile.accumulate(memory, blocks);
  OutputArguments out = args.out;
  out.address += workgroup_y() * args.slice_stride;
  tile.store(memory, out, corner);
}

}  // namespace

#define NYBL_DEFINE(m, n) \
  NYBL_KERNEL void nybl_gemm_##m##x##n(GemmArguments args) { gemm<m, n>(args); }
NYBL_GFX950_TILES(NYBL_DEFINE)

}  // namespace nybl::gfx950
