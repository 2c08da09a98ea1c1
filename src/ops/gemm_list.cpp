#include <algorithm>
#include <iterator>

#include "core/describe.h"
#include "nybl/explain.h"
#include "ops/configs.h"

namespace nybl {
namespace {

using core::Arguments;
using core::ListProblems;
using core::Purpose;

constexpr const char* kOperation = "gemm_list";

/// Which configs exist does not depend on the entries, and a query may not read them.
std::vector<Config> offered(const Arguments& check, ListProblems list) {
  DeviceListProblem smallest{};
  smallest.m = smallest.n = smallest.k = 1;
  list.entries = {&smallest, 1};
  list.options.config = {};
  return check.backend().configs(list);
}

void check_config(const Arguments& check, const ListProblems& list) {
  if (list.options.config == Config{}) return;
  ops::expect_offered(check, list.options.config, offered(check, list));
}

std::size_t measure(const Arguments& check, const ListProblems& list) {
  check_config(check, list);
  return list.entries.empty() ? 0 : check.backend().workspace_size(list);
}

void run(Arguments& check, const ListProblems& list, const Context& context) {
  const core::Call call = check.finish(context, measure(check, list));
  if (!list.entries.empty()) check.backend().gemm_list(list, call);
}

/// The CPU's workspace depends on the entries, which `workspace_size` cannot see.
void run_with_own_workspace(Arguments& check, ListProblems list) {
  std::vector<DeviceListProblem> entries;
  std::ranges::copy_if(list.entries, std::back_inserter(entries),
                       [](const DeviceListProblem& entry) { return entry.m > 0 && entry.n > 0; });
  list.entries = entries;
  static_assert(__STDCPP_DEFAULT_NEW_ALIGNMENT__ >= kBufferAlignment);
  std::vector<std::byte> workspace(measure(check, list));
  run(check, list, {.workspace = {workspace.data(), workspace.size()}});
}

}  // namespace

void gemm_list(const GemmListArgs& args, const Context& context, const Options& options) {
  if (args.problems.empty()) return;
  Arguments check(kOperation, Purpose::call);
  std::vector<DeviceListProblem> entries;
  run(check, core::describe(check, args, options, entries), context);
}

std::size_t workspace_size(const GemmListArgs& args, const Options& options) {
  if (args.problems.empty()) return 0;
  Arguments check(kOperation, Purpose::query);
  std::vector<DeviceListProblem> entries;
  return measure(check, core::describe(check, args, options, entries));
}

std::vector<Config> configs(const GemmListArgs& args) {
  if (args.problems.empty()) return {};
  Arguments check(kOperation, Purpose::query);
  std::vector<DeviceListProblem> entries;
  return offered(check, core::describe(check, args, {}, entries));
}

std::vector<Step> explain(const GemmListArgs& args, const Options& options, Stream stream) {
  Arguments check(kOperation, Purpose::query);
  std::vector<DeviceListProblem> entries;
  const ListProblems list = core::describe(check, args, options, entries);
  std::vector<Step> steps;
  if (entries.empty()) return steps;
  check_config(check, list);
  check.backend().gemm_list(list, check.dry_run(stream, steps));
  return steps;
}

void gemm_list(const DeviceGemmListArgs& args, const Context& context, const Options& options) {
  Arguments check(kOperation, Purpose::call);
  const ListProblems list = core::describe(check, args, options);
  if (list.on_device) {
    run(check, list, context);
  } else {
    run_with_own_workspace(check, list);
  }
}

std::size_t workspace_size(const DeviceGemmListArgs& args, const Options& options) {
  Arguments check(kOperation, Purpose::query);
  const ListProblems list = core::describe(check, args, options);
  if (list.on_device) return measure(check, list);
  check_config(check, list);
  return 0;
}

}  // namespace nybl
