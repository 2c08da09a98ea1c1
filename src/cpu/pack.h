// Weights into panels: once by `pack`, or a slab at a time during a product.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/problem.h"
#include "cpu/kernels.h"

namespace nybl::cpu {

std::size_t packed_size(const core::Matrix& w);
void pack(const core::Matrix& w, void* storage);
void unpack(const core::Matrix& packed, const core::Destination& out);

struct SlabPlace {
  std::int64_t group = 0;
  std::int64_t feature = 0;  ///< A multiple of `kSlabFeatures`.
  std::int64_t block = 0;
  int blocks = 0;
};

/// A view of packed weights. Others are first copied to `scratch`, of `slab_bytes` bytes.
Slab slab_of(const core::Matrix& w, const SlabPlace& place, std::byte* scratch);
/// The weights as `dequantize` gives them in FP32, in `scratch`.
Slab dequantized_slab_of(const core::Matrix& w, const SlabPlace& place, std::byte* scratch);
std::int64_t slab_bytes(Format format, std::int64_t blocks);

}  // namespace nybl::cpu
