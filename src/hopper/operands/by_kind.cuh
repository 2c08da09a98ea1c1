// The operand policy of each kind.
#pragma once

#include <tuple>

#include "hopper/operands/block_scaled.cuh"
#include "hopper/operands/decoded.cuh"
#include "hopper/operands/direct.cuh"
#include "hopper/operands/folded.cuh"
#include "hopper/operands/fp8_decoder.cuh"
#include "hopper/operands/int4_decoder.cuh"
#include "hopper/operands/mxfp4_decoder.cuh"
#include "hopper/operands/mxfp4_f16_decoder.cuh"
#include "hopper/operands/nvfp4_decoder.cuh"
#include "hopper/operands/plain_mxfp4.cuh"
#include "hopper/operands/row_scaled.cuh"

namespace nybl::hopper {

/// In the order of `OperandKind`.
template <class Tile>
using AllOperands =
    std::tuple<DirectOperands<Tile, ptx::MmaType::bf16>, DirectOperands<Tile, ptx::MmaType::f16>,
               DecodedOperands<Tile, Mxfp4Decoder>, RowScaledOperands<Tile, ptx::MmaType::s8>,
               RowScaledOperands<Tile, ptx::MmaType::e4m3>, FoldedOperands<Tile>,
               DecodedOperands<Tile, Nvfp4Decoder>, DecodedOperands<Tile, Int4Decoder<false>>,
               DecodedOperands<Tile, Int4Decoder<true>>, DecodedOperands<Tile, Fp8Decoder>,
               BlockScaledOperands<Tile>, DecodedOperands<Tile, Mxfp4F16Decoder>,
               PlainMxfp4Operands<Tile>>;

static_assert(std::tuple_size_v<AllOperands<void>> == kOperandKindCount);

template <class Tile>
using OperandsOf = std::tuple_element_t<static_cast<int>(Tile::kKind), AllOperands<Tile>>;

}  // namespace nybl::hopper
