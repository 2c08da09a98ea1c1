// The kernels that change how a matrix is stored.
#pragma once

#include "core/backend.h"
#include "gfx950/layout.h"

namespace nybl::gfx950 {

void quantize(const core::Matrix& x, const core::Destination& out, Rounding rounding,
              const core::Call& call);
void dequantize(const core::Matrix& q, const core::MutableArray& out, const core::Call& call);

/// Collects up to `kMaxRelayouts` copies, of MXFP4 or 16-bit floats, for one launch.
class Relayouts {
 public:
  void add_values(const Placement& from, const Placement& to);
  void add_scales(const Placement& from, const Placement& to);
  /// Does nothing if there is nothing to copy.
  void launch(const core::Call& call);

 private:
  void add(const Relayout& job);

  RelayoutArguments arguments_{};
  int jobs_ = 0;
};

/// Both values and scales.
void copy(const Placement& from, const Placement& to, const core::Call& call);

}  // namespace nybl::gfx950
