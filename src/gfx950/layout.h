// Where an MXFP4 matrix lies in memory, and how it gets into a form that the GEMM kernel can load.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/backend.h"
#include "gfx950/arguments.h"

namespace nybl::gfx950 {

struct Placement {
  Layout codes{};
  Layout scales{};
  Content scale_content = Content::shuffled_scales;
  std::int64_t rows = 0;
  std::int64_t k = 0;
  /// Whether a last block that K does not fill is there in full, and ends in zeros.
  bool whole_blocks = false;

  /// `first` is a multiple of 32.
  Placement slice(std::int64_t first, std::int64_t count) const;
};

Placement placement_of(const core::Matrix& matrix);
Placement placement_of(const core::Destination& out, std::int64_t rows, std::int64_t k);

/// The packed form: the codes step by step, so that what a tile loads at once is contiguous, and
/// then the shuffled scales.
Placement packed_at(const void* storage, std::int64_t rows, std::int64_t k);
std::size_t packed_bytes(std::int64_t rows, std::int64_t k);

void copy(const Placement& from, const Placement& to, const core::Call& call);

/// `source` as the kernel takes it. What it cannot load in place is first packed into `scratch`.
OperandArguments make_loadable(const Placement& source, void* scratch, const core::Call& call);

}  // namespace nybl::gfx950
