// Which part of a fused layer each worker does. This is plain arithmetic, so the host tests it.
//
// A group is an expert with up to 16 of its pairs, and a slice is 64 of its H features. The groups'
// slices lie end to end, and each worker takes an equal span of them. A run is the part of a span
// within one group.
#pragma once

#include "core/arithmetic.h"

namespace nybl::hopper {

inline constexpr int kGroupTokens = 16;

struct Run {
  int first_slice;
  int slices;
};

/// The rows of partial sums that hold a pair's output. The run that starts its group writes the row
/// with the pair's own index. Only a worker's first run can start later, and has the worker's rows.
struct alignas(16) PairRows {
  int count;   ///< 0 if the pair is skipped.
  int second;  ///< The further ones are a group's most tokens apart.
  int expert;
};

class SliceSchedule {
 public:
  NYBL_HOST_DEVICE SliceSchedule(unsigned groups, unsigned slices, unsigned workers)
      : slices_(slices),
        all_(groups * slices),
        span_(groups == 0 ? 1 : core::ceil_div(all_, workers)) {}

  NYBL_HOST_DEVICE int span() const { return static_cast<int>(span_); }

  NYBL_HOST_DEVICE int first_group(unsigned worker) const {
    return static_cast<int>(worker * span_ / slices_);
  }

  /// It has no slices where the worker has no part of that group.
  NYBL_HOST_DEVICE Run run(unsigned worker, unsigned group) const {
    const auto within = [&](unsigned position) {
      const auto slice = static_cast<int>((position < all_ ? position : all_) - group * slices_);
      return slice < 0 ? 0 : slice < static_cast<int>(slices_) ? slice : static_cast<int>(slices_);
    };
    const int first = within(worker * span_);
    return {first, within((worker + 1) * span_) - first};
  }

  NYBL_HOST_DEVICE int first_worker(unsigned group) const {
    return static_cast<int>(group * slices_ / span_);
  }

  NYBL_HOST_DEVICE int workers_of(unsigned group) const {
    return static_cast<int>(((group + 1) * slices_ - 1) / span_) - first_worker(group) + 1;
  }

 private:
  unsigned slices_;
  unsigned all_;
  unsigned span_;
};

}  // namespace nybl::hopper
