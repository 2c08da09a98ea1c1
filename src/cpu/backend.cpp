#include "core/backend.h"

#include <omp.h>

#include <cstring>
#include <string>

#include "cpu/experts.h"
#include "cpu/gemm.h"
#include "cpu/pack.h"
#include "cpu/plan.h"
#include "cpu/quantize.h"
#include "cpu/select.h"

namespace nybl::core {
namespace {

bool only_explains(const Call& call, const char* kernel) {
  if (call.dry_run == nullptr) return false;
  call.dry_run->push_back({.kernel = kernel, .blocks = omp_get_max_threads()});
  return true;
}

class CpuBackend final : public Backend {
 public:
  BackendInfo info() const override {
    BackendInfo info{"cpu", DeviceType::cpu, true, {}, {}};
    try {
      const int threads = omp_get_max_threads();
      info.description = std::string(cpu::instruction_set().name) + ", " + std::to_string(threads) +
                         (threads == 1 ? " thread" : " threads");
      info.devices.push_back({});
    } catch (const Error& error) {
      info.description = error.what();
    }
    return info;
  }

  // A bad NYBL_CPU_ISA must throw here, before any thread starts.
  void check_device(Device /*device*/) const override { cpu::instruction_set(); }

  void read(const void* source, void* host, std::size_t bytes,
            const Call& /*call*/) const override {
    std::memcpy(host, source, bytes);
  }

  void quantize(const Matrix& x, const Destination& out, Rounding rounding,
                const Call& /*call*/) const override {
    cpu::quantize(x, out, rounding);
  }
  void dequantize(const Matrix& q, const MutableArray& out, const Call& /*call*/) const override {
    cpu::dequantize(q, out);
  }

  std::size_t packed_size(const Matrix& w) const override { return cpu::packed_size(w); }
  void pack(const Matrix& w, void* storage, const Call& /*call*/) const override {
    cpu::pack(w, storage);
  }
  void unpack(const Matrix& packed, const Destination& out, const Call& /*call*/) const override {
    cpu::unpack(packed, out);
  }

  std::vector<Config> configs(const GemmProblem& /*problem*/) const override {
    return cpu::all_configs();
  }
  std::size_t workspace_size(const GemmProblem& problem) const override {
    return cpu::workspace_size(problem);
  }
  void gemm(const GemmProblem& problem, const Call& call) const override {
    cpu::gemm(problem, call);
  }

  std::vector<Config> configs(const ListProblems& /*list*/) const override {
    return cpu::all_configs();
  }
  std::size_t workspace_size(const ListProblems& list) const override {
    return cpu::workspace_size(list);
  }
  void gemm_list(const ListProblems& list, const Call& call) const override {
    cpu::gemm_list(list, call);
  }

  void route(const RouteProblem& problem, const Call& /*call*/) const override {
    cpu::route(problem);
  }
  void dispatch(const DispatchProblem& problem, const Call& call) const override {
    if (!only_explains(call, "sort_and_gather")) cpu::dispatch(problem);
  }
  void combine(const CombineProblem& problem, const Call& call) const override {
    if (!only_explains(call, "combine")) cpu::combine(problem);
  }
};

}  // namespace

const Backend& cpu_backend() {
  static const CpuBackend backend;
  return backend;
}

}  // namespace nybl::core
