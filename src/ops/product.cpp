#include "ops/product.h"

#include <algorithm>

#include "core/registry.h"
#include "core/text.h"

namespace nybl::ops {
namespace {

bool has_output(const core::GemmProblem& problem) { return problem.m() > 0 && problem.n() > 0; }

}  // namespace

std::vector<Config> configs(const core::Backend& backend, core::GemmProblem problem) {
  for (core::Matrix* matrix : {&problem.x, &problem.w, &problem.up}) {
    matrix->groups = std::max<std::int64_t>(matrix->groups, 1);
    matrix->rows = std::max<std::int64_t>(matrix->rows, 1);
  }
  problem.options.config = {};
  return backend.configs(problem);
}

std::size_t workspace_size(const core::Backend& backend, const core::GemmProblem& problem) {
  return has_output(problem) ? backend.workspace_size(problem) : 0;
}

void run(const core::Backend& backend, const core::GemmProblem& problem, const core::Call& call) {
  if (has_output(problem)) backend.gemm(problem, call);
}

core::GemmProblem zero_fill(const core::MutableArray& out, std::int64_t rows, std::int64_t cols) {
  const core::Array nothing{.dtype = DType::bf16};
  return {
      .x = {.rows = rows, .values = nothing}, .w = {.rows = cols, .values = nothing}, .out = out};
}

bool is_offered(const Config& wanted, const std::vector<Config>& offered) {
  return std::ranges::any_of(offered,
                             [&](const Config& config) { return core::agrees(wanted, config); });
}

void expect_offered(const core::Arguments& check, const Config& wanted,
                    const std::vector<Config>& offered) {
  if (is_offered(wanted, offered)) return;
  check.fail("config",
             core::concat("one that the ", core::backend_name(check.device().type),
                          " back end has for these operands"),
             core::concat(to_string(wanted), ". It has:", offered));
}

}  // namespace nybl::ops
