// From a workload to a launch of the GEMM kernel.
#pragma once

#include "hopper/launch/launcher.h"
#include "hopper/mainloop/params.h"
#include "hopper/plan/plan.h"

namespace nybl::hopper {

/// The kernel for a row of the tile table, or null. Defined in mainloop/instantiate.cuh.
template <OperandKind kKind, Family kFamily>
const void* gemm_kernel(int tile_index);

/// A plan, with as many blocks as the stream can run at once.
class GemmLaunch {
 public:
  GemmLaunch(Workload work, const Launcher& launcher);

  const Plan& plan() const { return plan_; }

  /// Completes `params` from the plan.
  void launch(GemmParams& params) const;

 private:
  /// Whether any of the plan's clusters fit.
  bool choose(const Workload& work);
  void describe(const GemmParams& params, Step& step) const;

  const Launcher& launcher_;
  OperandKind kind_;
  Family family_;
  Plan plan_;
  const void* kernel_ = nullptr;
  Launcher::Shape shape_{};
};

}  // namespace nybl::hopper
