#include "core/backend.h"

#include "core/layers.h"
#include "core/text.h"

namespace nybl::core {
namespace {

[[noreturn]] void lacks(const Backend& backend, const char* operation) {
  throw Error(concat(operation, ": the ", backend.info().name, " back end has no ", operation));
}

}  // namespace

void Backend::read(const void*, void*, std::size_t, const Call&) const {
  lacks(*this, "NYBL_CHECK");
}

void Backend::quantize(const Matrix&, const Destination&, Rounding, const Call&) const {
  lacks(*this, "quantize");
}

void Backend::dequantize(const Matrix&, const MutableArray&, const Call&) const {
  lacks(*this, "dequantize");
}

std::size_t Backend::packed_size(const Matrix&) const { lacks(*this, "pack"); }

void Backend::pack(const Matrix&, void*, const Call&) const { lacks(*this, "pack"); }

void Backend::unpack(const Matrix&, const Destination&, const Call&) const {
  lacks(*this, "unpack");
}

std::vector<Config> Backend::configs(const GemmProblem&) const { lacks(*this, "gemm"); }

bool Backend::offers(const GemmProblem& problem, const Config& wanted) const {
  return is_offered(wanted, configs(problem));
}

std::size_t Backend::workspace_size(const GemmProblem&) const { lacks(*this, "gemm"); }

void Backend::gemm(const GemmProblem&, const Call&) const { lacks(*this, "gemm"); }

std::vector<Config> Backend::configs(const ListProblems&) const { lacks(*this, "gemm_list"); }

std::size_t Backend::workspace_size(const ListProblems&) const { lacks(*this, "gemm_list"); }

void Backend::gemm_list(const ListProblems&, const Call&) const { lacks(*this, "gemm_list"); }

void Backend::route(const RouteProblem&, const Call&) const { lacks(*this, "route"); }

std::size_t Backend::workspace_size(const BlockProblem& problem) const {
  return BlockSteps(*this, problem, {}).bytes;
}

void Backend::feed_forward(const BlockProblem& problem, const Call& call) const {
  const BlockSteps steps(*this, problem, call.workspace);
  if (steps.up.has_output()) gemm(steps.up, call.with(steps.scratch));
  gemm(steps.down, call.with(steps.scratch));
}

std::size_t Backend::workspace_size(const MoeProblem& problem) const {
  return MoeSteps(*this, problem, {}).bytes;
}

void Backend::moe(const MoeProblem& problem, const Call& call) const {
  const MoeSteps steps(*this, problem, call.workspace);
  dispatch(steps.dispatch, call);
  feed_forward(steps.experts, call.with(steps.scratch));
  combine(steps.combine, call);
}

void Backend::dispatch(const DispatchProblem&, const Call&) const { lacks(*this, "moe"); }

void Backend::combine(const CombineProblem&, const Call&) const { lacks(*this, "moe"); }

}  // namespace nybl::core
