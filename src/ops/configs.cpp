#include "ops/configs.h"

#include <algorithm>

#include "core/registry.h"
#include "core/text.h"

namespace nybl::ops {
namespace {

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

std::vector<Config> configs(const core::Backend& backend, Products products) {
  std::vector<Config> shared = backend.configs(for_listing(*products.front()));
  for (const core::GemmProblem* product : products.subspan(1)) {
    const std::vector<Config> own = backend.configs(for_listing(*product));
    std::erase_if(shared, [&](const Config& config) { return !core::is_offered(config, own); });
  }
  return shared;
}

bool offers(const core::Backend& backend, Products products, const Config& wanted) {
  return std::ranges::all_of(products, [&](const core::GemmProblem* product) {
    return backend.offers(for_listing(*product), wanted);
  });
}

void expect_offered(const core::Arguments& check, const Config& wanted,
                    const std::vector<Config>& offered, const char* name) {
  if (core::is_offered(wanted, offered)) return;
  check.fail(name,
             core::concat("one that the ", core::backend_name(check.device().type),
                          " back end has for these operands"),
             core::concat(to_string(wanted), ". It has:", offered));
}

}  // namespace nybl::ops
