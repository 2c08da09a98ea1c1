#pragma once

#include "cpu/kernels.h"
#include "cpu/micro/activations.h"
#include "cpu/micro/convert.h"
#include "cpu/micro/epilogue.h"
#include "cpu/micro/float_product.h"
#include "cpu/micro/integer_product.h"
#include "cpu/micro/scaled_codes.h"

namespace nybl::cpu::micro {

/// `Isa` lives in an unnamed namespace, and has:
///   Floats, Ints, Words        vectors of float, int32 and uint32, all of one size
///   kVectors                   a register tile's width, in vectors
///   kFloatRows, kIntegerRows   its height in each product
///   fma(a, b, c)               a·b + c
///   code_values(words, index)  the value of code `index` of each word
///   e4m3_values(words, index)  the value of E4M3 byte `index` of each word
///   doubled_values(words)      twice the value of the code in each byte, plus any fixed offset
///   dot(sums, weights, x)      adds each word's four byte products to sums of any form
///   total(sums)                those sums as int32
///   start(first, second)       the sums that cancel the offset, given the block's totals of the
///                              first two and of the last two activations of each word
template <class Isa>
static constexpr Kernels make_kernels(Multiply<float>* multiply_floats = FloatProduct<Isa>::run) {
  static_assert(kStripFeatures<Isa> % kPanelRows == 0 && kSlabFeatures % kStripFeatures<Isa> == 0);
  return {.multiply_floats = multiply_floats,
          .multiply_integers = IntegerProduct<Isa>::run,
          .to_floats = to_floats,
          .from_floats = from_floats,
          .range_of = range_of,
          .quantize = quantize,
          .dequantize = dequantize,
          .encode = encode,
          .decode = decode,
          .round_to_integers = round_to_integers<Isa>,
          .decode_to_integers = decode_to_integers<Isa>,
          .all_finite = all_finite,
          .add_bias = add_bias,
          .scale_rows = scale_rows,
          .activate = Activations<Isa>::run};
}

}  // namespace nybl::cpu::micro
