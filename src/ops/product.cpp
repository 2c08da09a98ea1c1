#include "ops/product.h"

#include <algorithm>

#include "core/registry.h"
#include "core/text.h"

namespace nybl::ops {
namespace {

bool has_output(const core::GemmProblem& problem) { return problem.m() > 0 && problem.n() > 0; }

/// What a back end lists its Configs for: never empty, and without a Config of its own.
core::GemmProblem for_listing(core::GemmProblem problem) {
  for (core::Matrix* matrix : {&problem.x, &problem.w, &problem.up}) {
    matrix->groups = std::max<std::int64_t>(matrix->groups, 1);
    matrix->rows = std::max<std::int64_t>(matrix->rows, 1);
  }
  problem.options.config = {};
  return problem;
}

}  // namespace

std::vector<Config> configs(const core::Backend& backend, const core::GemmProblem& problem) {
  return backend.configs(for_listing(problem));
}

bool offers(const core::Backend& backend, const core::GemmProblem& problem, const Config& wanted) {
  return backend.offers(for_listing(problem), wanted);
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

void expect_offered(const core::Arguments& check, const Config& wanted,
                    const std::vector<Config>& offered) {
  if (core::is_offered(wanted, offered)) return;
  check.fail("config",
             core::concat("one that the ", core::backend_name(check.device().type),
                          " back end has for these operands"),
             core::concat(to_string(wanted), ". It has:", offered));
}

}  // namespace nybl::ops
