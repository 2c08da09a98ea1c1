// Puts the policies together. The build includes this once for each operand kind and family.
#pragma once

#include <tuple>
#include <type_traits>
#include <utility>

#include "hopper/epilogue/gated.cuh"
#include "hopper/epilogue/linear.cuh"
#include "hopper/mainloop/kernel.cuh"
#include "hopper/operands/decoded.cuh"
#include "hopper/operands/direct.cuh"
#include "hopper/operands/folded.cuh"
#include "hopper/operands/fp8_decoder.cuh"
#include "hopper/operands/int4_decoder.cuh"
#include "hopper/operands/mxfp4_decoder.cuh"
#include "hopper/operands/nvfp4_decoder.cuh"
#include "hopper/operands/row_scaled.cuh"
#include "hopper/reduce/split_k.cuh"
#include "hopper/scheduler/groups.cuh"
#include "hopper/scheduler/list.cuh"

namespace nybl::hopper {

/// In the order of `OperandKind`.
template <class Tile>
using AllOperands =
    std::tuple<DirectOperands<Tile, ptx::MmaType::bf16>, DirectOperands<Tile, ptx::MmaType::f16>,
               DecodedOperands<Tile, Mxfp4Decoder>, RowScaledOperands<Tile, ptx::MmaType::s8>,
               RowScaledOperands<Tile, ptx::MmaType::e4m3>, FoldedOperands<Tile>,
               DecodedOperands<Tile, Nvfp4Decoder>, DecodedOperands<Tile, Int4Decoder<false>>,
               DecodedOperands<Tile, Int4Decoder<true>>, DecodedOperands<Tile, Fp8Decoder>>;

template <OperandKind kKind, Family kFamily, int kIndex>
const void* kernel_if_any() {
  if constexpr (tile_layout(kKind, kFamily, kIndex).exists) {
    using T = Tile<kKind, kFamily, kIndex>;
    constexpr bool kIsList = kFamily == Family::list;
    static_assert(std::tuple_size_v<AllOperands<T>> == kOperandKindCount);
    return reinterpret_cast<const void*>(
        &gemm<T, std::tuple_element_t<static_cast<int>(kKind), AllOperands<T>>,
              std::conditional_t<kIsList, ListScheduler<T>, GroupScheduler<T>>,
              std::conditional_t<kIsList, NoReduction<T>, SplitKReduction<T>>,
              std::conditional_t<kFamily == Family::gated, GatedEpilogue<typename T::Stored>,
                                 LinearEpilogue<typename T::Stored>>>);
  } else {
    return nullptr;
  }
}

template <OperandKind kKind, Family kFamily, int... kIndices>
const void* kernel_at(int index, std::integer_sequence<int, kIndices...>) {
  const void* kernels[] = {kernel_if_any<kKind, kFamily, kIndices>()...};
  return kernels[index];
}

template <OperandKind kKind, Family kFamily>
const void* gemm_kernel(int tile_index) {
  return kernel_at<kKind, kFamily>(tile_index, std::make_integer_sequence<int, kTileCount>{});
}

}  // namespace nybl::hopper
