// The 8-wave ping-pong GEMM. docs/gfx950.md draws its schedule and shows why it cannot race.

#include "gfx950/kernels/output.h"
#include "gfx950/kernels/product.h"

namespace nybl::gfx950 {
namespace {

template <Product P>
class MainLoop {
  using Shape = P::Shape;
  static constexpr int kTileK = Shape::kTileK;
  // A buffer holds one step: x, and then w.
  static constexpr int kW = P::X::kBytes;
  static constexpr int kBufferBytes = P::X::kBytes + P::W::kBytes;

 public:
  static constexpr int kLdsBytes = Shape::kGrid.k * 2 * kBufferBytes;

  /// Sums over this wave's `k` elements, which may be 0 or less, in as many steps as `longest_k`
  /// has.
  NYBL_DEVICE static void run(P& product, Shape::Sums& sums, LdsByte* memory, int k,
                              int longest_k) {
    const bool trailing = wave() >= kWaves / 2;
    LdsByte* buffers = memory + Shape::wave_k() * 2 * kBufferBytes;
    product.x.copy_next_step(buffers, k);
    product.w.copy_next_step(buffers + kW, k);
    product.w.copy_next_step(buffers + kBufferBytes + kW, k - kTileK);
    wait_for_copies<P::W::kCopies>();
    barrier();

    if (trailing) barrier();  // From here on, one half multiplies while the other loads.
    unsigned current = 0;
    do {
      const unsigned next = kBufferBytes - current;
      step(product, sums, buffers + current, buffers, next, current + kW, k);
      current = next;
      k -= kTileK;
      longest_k -= kTileK;
    } while (longest_k > 0);
    if (!trailing) barrier();
    wait_for_copies<0>();  // Those past the end read nothing, but they do write zeros.
  }

 private:
  /// Without `__restrict` the compiler would wait for every copy before the first read. Where a
  /// copy does overwrite what was read, two barriers lie between them.
  NYBL_DEVICE static void step(P& product, Shape::Sums& sums, LdsByte* __restrict current,
                               LdsByte* __restrict buffers, unsigned next_x, unsigned next_w,
                               int k) {
    product.x.copy_next_step(buffers + next_x, k - kTileK);
    product.template read<0>(current, current + kW, k);
    wait_for_lds();
    barrier();

    multiply<0>(product, sums);
    barrier();

    // All of this step's w is in registers, so its buffer can take the step after the next.
    product.w.copy_next_step(buffers + next_w, k - 2 * kTileK);
    product.template read<1>(current, nullptr, k);
    wait_for_lds();
    wait_for_copies<P::W::kCopies>();
    barrier();

    // The double barrier: the other half is one barrier behind, so only the second one after our
    // wait tells us that its copies have landed too. Multiplying from registers fills the gap.
    multiply<1>(product, sums);
    barrier();
  }

  template <int Half>
  NYBL_DEVICE static void multiply(const P& product, Shape::Sums& sums) {
    __builtin_amdgcn_s_setprio(1);
    product.template multiply<Half>(sums);
    for (auto& row : sums) {
      for (Quad& quad : row) pin(quad);
    }
    __builtin_amdgcn_s_setprio(0);
  }
};

template <Product P>
NYBL_DEVICE void gemm(const GemmArguments& args) {
  using Shape = P::Shape;
  constexpr int kTileM = Shape::M::kRows;
  constexpr int kTileN = Shape::N::kRows;
  static_assert(TileWriter<Shape>::kLdsBytes <= MainLoop<P>::kLdsBytes);
  [[clang::loader_uninitialized]] alignas(16) static LdsByte memory[MainLoop<P>::kLdsBytes];

  const Position tile =
      tile_of(workgroup_x(), ceil_div(args.out.rows, kTileM), ceil_div(args.out.cols, kTileN));
  const Position corner{tile.row * kTileM, tile.col * kTileN};
  const unsigned first_k = (Shape::kGrid.k > 1 ? Shape::wave_k() : workgroup_y()) * args.slice_k;
  const int k = min<int>(args.k - first_k, args.slice_k);

  P product{{args.x, {corner.row, first_k / kStepElements}, Shape::wave_m()},
            {args.w, {corner.col, first_k / kStepElements}, Shape::wave_n()}};
  typename Shape::Sums sums = {};
  MainLoop<P>::run(product, sums, memory, k, Shape::kGrid.k > 1 ? args.slice_k : k);

  OutputArguments out = args.out;
  out.address += workgroup_y() * args.slice_stride;
  TileWriter<Shape>(out, corner).write(sums, memory);
}

}  // namespace

#define NYBL_DEFINE_FP4(m, n) \
  NYBL_KERNEL void nybl_gemm_##m##x##n(GemmArguments args) { gemm<Fp4Product<m, n>>(args); }
NYBL_GFX950_FP4_TILES(NYBL_DEFINE_FP4)

#define NYBL_DEFINE_FLOAT(type, m, n)                                 \
  NYBL_KERNEL void nybl_gemm_##type##_##m##x##n(GemmArguments args) { \
    gemm<FloatProduct<m, n, FloatType::type>>(args);                  \
  }
#define NYBL_DEFINE_FLOATS(m, n) NYBL_DEFINE_FLOAT(bf16, m, n) NYBL_DEFINE_FLOAT(f16, m, n)
NYBL_GFX950_FLOAT_TILES(NYBL_DEFINE_FLOATS)

}  // namespace nybl::gfx950
