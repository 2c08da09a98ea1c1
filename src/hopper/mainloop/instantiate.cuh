// Puts the policies together. The build includes this once for each operand kind and family.
#pragma once

#include <type_traits>
#include <utility>

#include "hopper/epilogue/gated.cuh"
#include "hopper/epilogue/linear.cuh"
#include "hopper/mainloop/kernel.cuh"
#include "hopper/operands/by_kind.cuh"
#include "hopper/reduce/split_k.cuh"
#include "hopper/scheduler/groups.cuh"
#include "hopper/scheduler/list.cuh"

namespace nybl::hopper {

template <OperandKind kKind, Family kFamily, int kIndex>
const void* kernel_if_any() {
  if constexpr (tile_layout(kKind, kFamily, kIndex).exists) {
    using T = Tile<kKind, kFamily, kIndex>;
    constexpr bool kIsList = kFamily == Family::list;
    return reinterpret_cast<const void*>(
        &gemm<T, OperandsOf<T>, std::conditional_t<kIsList, ListScheduler<T>, GroupScheduler<T>>,
              std::conditional_t<T::kLayout.splits_k, SplitKReduction<T>, NoReduction<T>>,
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
