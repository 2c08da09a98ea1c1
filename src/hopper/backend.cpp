#include "core/backend.h"

#include <string>
#include <vector>

#include "hopper/convert/convert.h"
#include "hopper/launch/gemm.h"
#include "hopper/launch/moe.h"
#include "hopper/moe/moe.h"
#include "hopper/plan/tiers.h"

namespace nybl::hopper {
namespace {

using core::Call;
using core::Matrix;

class HopperBackend final : public core::Backend {
 public:
  BackendInfo info() const override { return describe_devices(); }

  void check_device(Device device) const override {
    if (hopper_sms(device.index) > 0) return;
    throw Error("expected a Hopper GPU (compute capability 9.0) at cuda:" +
                std::to_string(device.index) + ", found " + info().description);
  }

  void read(const void* source, void* host, std::size_t bytes, const Call& call) const override {
    const Launcher launcher(call);
    check(cudaMemcpyAsync(host, source, bytes, cudaMemcpyDeviceToHost, launcher.stream()),
          "copy to the host");
    check(cudaStreamSynchronize(launcher.stream()), "copy to the host");
  }

  void quantize(const Matrix& x, const core::Destination& out, Rounding rounding,
                const Call& call) const override {
    hopper::quantize(x, out, rounding, Launcher(call));
  }

  void dequantize(const Matrix& q, const core::MutableArray& out, const Call& call) const override {
    hopper::dequantize(q, out, {}, {}, Launcher(call));
  }

  std::size_t packed_size(const Matrix& w) const override { return hopper::packed_size(w); }

  void pack(const Matrix& w, void* storage, const Call& call) const override {
    const Launcher launcher(call);
    hopper::pack(w, storage, {}, {}, launcher);
    measure_packed(w, storage, {}, launcher);
  }

  void unpack(const Matrix& packed, const core::Destination& out, const Call& call) const override {
    hopper::unpack(packed, out, Launcher(call));
  }

  std::vector<Config> configs(const core::GemmProblem& problem) const override {
    return gemm_configs(problem);
  }
  bool offers(const core::GemmProblem& problem, const Config& wanted) const override {
    return gemm_offers(problem, wanted);
  }
  std::size_t workspace_size(const core::GemmProblem& problem) const override {
    return gemm_workspace(problem);
  }
  void gemm(const core::GemmProblem& problem, const Call& call) const override {
    run_gemm(problem, call.workspace, Launcher(call));
  }

  std::vector<Config> configs(const core::ListProblems&) const override { return list_configs(); }
  std::size_t workspace_size(const core::ListProblems& list) const override {
    return list_workspace(list);
  }
  void gemm_list(const core::ListProblems& list, const Call& call) const override {
    run_list(list, call.workspace, Launcher(call));
  }

  void route(const core::RouteProblem& problem, const Call& call) const override {
    hopper::route(problem, Launcher(call));
  }

  void feed_forward(const core::BlockProblem& problem, const Call& call) const override {
    run_block({*this, problem, call.workspace}, Launcher(call));
  }

  std::size_t workspace_size(const core::MoeProblem& problem) const override {
    return moe_workspace(*this, problem);
  }
  void moe(const core::MoeProblem& problem, const Call& call) const override {
    run_moe(*this, problem, call);
  }
};

}  // namespace
}  // namespace nybl::hopper

const nybl::core::Backend& nybl::core::hopper_backend() {
  static const hopper::HopperBackend backend;
  return backend;
}
