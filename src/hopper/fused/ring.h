// Where each stage lies in a consumer's share of shared memory. This is plain arithmetic, so the
// host tests it.
//
// Once DRAM is busy, an SM gets a share of it in proportion to the bytes that it has asked for. So
// a stage takes only the room that it needs, and short products keep as much in flight as long.
#pragma once

#include "core/arithmetic.h"

namespace nybl::hopper {

class StageRing {
 public:
  NYBL_HOST_DEVICE explicit StageRing(int bytes) : bytes_(bytes) {}

  /// Gives the next stage's offset. One that would pass the end starts the next lap.
  NYBL_HOST_DEVICE int take(int bytes) {
    if (end_ + bytes > bytes_) {
      lap_ += bytes_;
      end_ = 0;
    }
    end_ += bytes;
    return end_ - bytes;
  }

  /// For an offset just taken: a place that stays distinct from lap to lap.
  NYBL_HOST_DEVICE unsigned mark(int offset) const { return lap_ + offset; }

  /// Whether the last stage taken has come round to an earlier one.
  NYBL_HOST_DEVICE bool has_reached(unsigned earlier) const {
    return mark(end_) - earlier > static_cast<unsigned>(bytes_);
  }

 private:
  int bytes_;
  int end_ = 0;
  unsigned lap_ = 0;
};

}  // namespace nybl::hopper
