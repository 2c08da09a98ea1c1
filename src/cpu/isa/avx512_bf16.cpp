// AVX-512 with BF16 dot products.
#include "cpu/isa/dot_int4.h"
#include "cpu/isa/dot_product.h"

namespace nybl::cpu::micro::bf16 {
namespace {

template <class Format, class Widened = DotProduct::Widened>
void multiply_quantized(const Rows<Bf16Block>& x, const Slab& w, std::byte* scratch, float* sums) {
  if (needs_narrow_tile(x.count)) {
    return multiply_at_once<NarrowDotProduct, NarrowDotProduct, Format>(x, w, sums);
  }
  multiply_slab<DotProduct, DotProduct, Format, Widened>(x, w, scratch, sums);
}

void multiply(const Rows<Bf16Block>& x, const Slab& w, std::byte* scratch, float* sums) {
  switch (w.format) {
    case Format::bf16:
      return multiply_slab<DotProduct, DotProduct, Bf16Weights>(x, w, scratch, sums);
    case Format::mxfp4:
      return multiply_quantized<Mxfp4Weights>(x, w, scratch, sums);
    case Format::fp8:
      return multiply_quantized<Fp8Weights, DotProduct::WidenedFp8>(x, w, scratch, sums);
    case Format::nvfp4:
      return multiply_quantized<Nvfp4Weights>(x, w, scratch, sums);
    case Format::int4:
      return w.zeros.data == nullptr ? multiply_int4<SymmetricInt4>(x, w, scratch, sums)
                                     : multiply_int4<Int4WithZeros>(x, w, scratch, sums);
    case Format::f16:
    case Format::f32:
      __builtin_trap();  // Too many terms for any plan.
  }
}

}  // namespace
}  // namespace nybl::cpu::micro::bf16

constinit const nybl::cpu::Bf16Kernels nybl::cpu::avx512_bf16_kernels = {
    .tiles = false,
    .multiply = micro::bf16::multiply,
    .split = micro::bf16::split,
    .remove_gain = micro::bf16::remove_gain};
