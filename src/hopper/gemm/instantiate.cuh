// Puts the policies together. The build includes this once for each format and family.
#pragma once

#include <tuple>
#include <type_traits>
#include <utility>

#include "hopper/gemm/epilogues.cuh"
#include "hopper/gemm/mainloop.cuh"
#include "hopper/gemm/operands_16bit.cuh"
#include "hopper/gemm/operands_8bit.cuh"
#include "hopper/gemm/operands_mxfp4.cuh"
#include "hopper/gemm/operands_w4a8.cuh"
#include "hopper/gemm/scheduler_groups.cuh"
#include "hopper/gemm/scheduler_list.cuh"

namespace nybl::hopper {

/// In the order of `Format`.
template <class Tile>
using AllOperands =
    std::tuple<Operands16Bit<Tile, ptx::MmaType::bf16>, Operands16Bit<Tile, ptx::MmaType::f16>,
               OperandsMxfp4<Tile>, Operands8Bit<Tile, ptx::MmaType::s8>,
               Operands8Bit<Tile, ptx::MmaType::e4m3>, OperandsW4a8<Tile>>;

template <Format kFormat, Family kFamily, int kIndex>
const void* kernel_if_any() {
  if constexpr (tile_layout(kFormat, kFamily, kIndex).exists) {
    using T = Tile<kFormat, kFamily, kIndex>;
    return reinterpret_cast<const void*>(
        &gemm<T, std::tuple_element_t<static_cast<int>(kFormat), AllOperands<T>>,
              std::conditional_t<kFamily == Family::list, ListScheduler<T>, GroupScheduler<T>>,
              std::conditional_t<kFamily == Family::gated, SwigluEpilogue<typename T::Stored>,
                                 LinearEpilogue<typename T::Stored>>>);
  } else {
    return nullptr;
  }
}

template <Format kFormat, Family kFamily, int... kIndices>
const void* kernel_at(int index, std::integer_sequence<int, kIndices...>) {
  const void* kernels[] = {kernel_if_any<kFormat, kFamily, kIndices>()...};
  return kernels[index];
}

template <Format kFormat, Family kFamily>
const void* gemm_kernel(int tile_index) {
  return kernel_at<kFormat, kFamily>(tile_index, std::make_integer_sequence<int, kTileCount>{});
}

}  // namespace nybl::hopper
