#include "nybl/gemm.h"

#include <cstdlib>
#include <string_view>

#include "core/describe.h"
#include "ops/product.h"
#include "ops/tuning.h"

namespace nybl {
namespace {

using core::Arguments;
using core::GemmProblem;
using core::Purpose;

template <class Args>
GemmProblem plan(Arguments& check, const Args& args, const Options& options) {
  GemmProblem problem = core::describe(check, args, options);
  if (options.config != Config{} && !ops::offers(check.backend(), problem, options.config)) {
    ops::expect_offered(check, options.config, ops::configs(check.backend(), problem));
  }
  if (problem.w.groups == 0) return ops::zero_fill(problem.out, problem.m(), problem.n());
  ops::apply_tuning(check, {&problem});
  return problem;
}

bool debugging() {
  const char* const value = std::getenv("NYBL_CHECK");  // NOLINT(concurrency-mt-unsafe)
  return value != nullptr && std::string_view(value) == "1";
}

void check_ends(const Arguments& check, const GemmProblem& problem, const core::Call& call) {
  if (call.device.type == DeviceType::cpu) {
    core::expect_ordered_ends(check, problem.ends, problem.w.groups, problem.m());
  } else if (debugging()) {
    std::vector<std::int32_t> ends(problem.w.groups);
    const auto* const source = static_cast<const std::int32_t*>(problem.ends.data);
    const std::int64_t run = problem.ends.col_stride == 1 ? problem.w.groups : 1;
    for (std::int64_t group = 0; group < problem.w.groups; group += run) {
      check.backend().read(source + problem.ends.offset(0, 0, group), &ends[group],
                           run * sizeof(std::int32_t), call);
    }
    core::expect_ordered_ends(check, {.data = ends.data(), .col_stride = 1}, problem.w.groups,
                              problem.m());
  }
}

template <class Args>
void multiply(const char* operation, const Args& args, const Context& context,
              const Options& options) {
  Arguments check(operation, Purpose::call);
  const GemmProblem problem = plan(check, args, options);
  const core::Call call = check.finish(context, ops::workspace_size(check.backend(), problem));
  if (problem.grouped) check_ends(check, problem, call);
  ops::run(check.backend(), problem, call);
}

template <class Args>
std::size_t measure(const char* operation, const Args& args, const Options& options) {
  Arguments check(operation, Purpose::query);
  const GemmProblem problem = plan(check, args, options);
  return ops::workspace_size(check.backend(), problem);
}

template <class Args>
std::vector<Config> list_configs(const char* operation, const Args& args) {
  Arguments check(operation, Purpose::query);
  const GemmProblem problem = core::describe(check, args, {});
  return ops::configs(check.backend(), problem);
}

}  // namespace

void gemm(const GemmArgs& args, const Context& context, const Options& options) {
  multiply("gemm", args, context, options);
}

std::size_t workspace_size(const GemmArgs& args, const Options& options) {
  return measure("gemm", args, options);
}

std::vector<Config> configs(const GemmArgs& args) { return list_configs("gemm", args); }

void grouped_gemm(const GroupedGemmArgs& args, const Context& context, const Options& options) {
  multiply("grouped_gemm", args, context, options);
}

std::size_t workspace_size(const GroupedGemmArgs& args, const Options& options) {
  return measure("grouped_gemm", args, options);
}

std::vector<Config> configs(const GroupedGemmArgs& args) {
  return list_configs("grouped_gemm", args);
}

}  // namespace nybl
