// Weights as the kernels read them, a slab at a time.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/problem.h"
#include "cpu/plane.h"

namespace nybl::cpu {

struct SlabPlace {
  std::int64_t feature = 0;  ///< A multiple of `kSlabFeatures`.
  std::int64_t block = 0;
  int blocks = 0;
};

/// The slabs of one group.
class Slabs {
 public:
  Slabs(const core::Matrix& w, std::int64_t group);

  /// A view of what lies in panels. The rest is first copied to `scratch`, of `slab_bytes` bytes.
  Slab stored(const SlabPlace& place, std::byte* scratch) const;
  /// What `dequantize` gives in FP32, in `scratch`.
  Slab dequantized(const SlabPlace& place, std::byte* scratch) const;

 private:
  void add_scales(const SlabPlace& place, std::byte* scratch, Slab& slab) const;
  Panels fp8_scales(std::int64_t feature, std::int64_t col, std::int64_t cols,
                    std::byte* scratch) const;

  const core::Matrix& w_;
  std::int64_t group_;
  Plane values_;
  Plane scales_;
  Plane zeros_;
};

std::int64_t slab_bytes(Format format, std::int64_t blocks);

}  // namespace nybl::cpu
