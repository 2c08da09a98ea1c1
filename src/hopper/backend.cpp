#include "core/backend.h"

#include <string>
#include <vector>

#include "hopper/convert/convert.h"
#include "hopper/formats.h"
#include "hopper/moe/moe.h"
#include "hopper/packed_size.h"
#include "hopper/product.h"

namespace nybl::hopper {
namespace {

using core::Call;
using core::Matrix;

/// Whether each CUDA device is a Hopper. The kernels are built for sm_90a, which runs on no other.
struct Census {
  std::vector<bool> is_hopper;
  std::string problem;

  Census() {
    int count = 0;
    if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
      problem = cudaGetErrorString(status);
      static_cast<void>(cudaGetLastError());
      return;
    }
    for (int index = 0; index < count; ++index) {
      int major = 0;
      check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, index),
            "query a device");
      is_hopper.push_back(major == 9);
    }
  }
};

const Census& census() {
  static const Census devices;
  return devices;
}

class HopperBackend final : public core::Backend {
 public:
  BackendInfo info() const override {
    BackendInfo info{"hopper", DeviceType::cuda, true, {}, ""};
    for (int index = 0; index < static_cast<int>(census().is_hopper.size()); ++index) {
      cudaDeviceProp device{};
      check(cudaGetDeviceProperties(&device, index), "query a device");
      const bool usable = census().is_hopper[index];
      if (usable) info.devices.push_back({DeviceType::cuda, index});
      info.description +=
          (index > 0 ? "; " : "") + std::string(device.name) +
          (usable ? ", " + std::to_string(device.multiProcessorCount) + " SMs" : ", not a Hopper");
    }
    if (info.description.empty()) info.description = "no CUDA device: " + census().problem;
    return info;
  }

  void check_device(Device device) const override {
    const std::vector<bool>& is_hopper = census().is_hopper;
    const auto index = static_cast<std::size_t>(device.index);
    if (index < is_hopper.size() && is_hopper[index]) return;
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
    hopper::dequantize(q, out, {}, Launcher(call));
  }

  std::size_t packed_size(const Matrix& w) const override { return packed_bytes(w); }

  void pack(const Matrix& w, void* storage, const Call& call) const override {
    if (w.dtype == DType::mxfp4) {
      pack_mxfp4(w, storage, {}, {}, Launcher(call));
    } else {
      copy_16_bit(w, packed_16_bit_layout(w, storage), Launcher(call));
    }
  }

  void unpack(const Matrix& packed, const core::Destination& out, const Call& call) const override {
    if (packed.dtype == DType::mxfp4) {
      unpack_mxfp4(packed, out, Launcher(call));
      return;
    }
    Matrix rows = packed;
    rows.values = read_only(packed_16_bit_layout(packed, packed.values.data));
    copy_16_bit(rows, out.values, Launcher(call));
  }

  std::vector<Config> configs(const core::GemmProblem& problem) const override {
    return product_configs(problem);
  }
  bool offers(const core::GemmProblem& problem, const Config& wanted) const override {
    return product_offers(problem, wanted);
  }
  std::size_t workspace_size(const core::GemmProblem& problem) const override {
    return product_workspace(problem);
  }
  void gemm(const core::GemmProblem& problem, const Call& call) const override {
    run_product(problem, call.workspace, Launcher(call));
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
  std::size_t workspace_size(const core::DispatchProblem&) const override { return 0; }
  void dispatch(const core::DispatchProblem& problem, const Call& call) const override {
    hopper::dispatch(problem, Launcher(call));
  }
  void combine(const core::CombineProblem& problem, const Call& call) const override {
    hopper::combine(problem, Launcher(call));
  }
};

}  // namespace
}  // namespace nybl::hopper

const nybl::core::Backend& nybl::core::hopper_backend() {
  static const hopper::HopperBackend backend;
  return backend;
}
