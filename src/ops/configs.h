// Which Configs a call may ask for. Unless it has a `down_config`, its Config reaches each product.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "core/arguments.h"
#include "core/problem.h"

namespace nybl::ops {

inline auto products_of(core::GemmProblem& problem) { return std::array{&problem}; }
inline auto products_of(core::BlockProblem& block) { return std::array{&block.up, &block.down}; }
inline auto products_of(core::MoeProblem& layer) { return products_of(layer.experts); }

/// The products of one call. Their outputs may be empty.
using Products = std::span<core::GemmProblem* const>;

std::vector<Config> configs(const core::Backend& backend, Products products);
bool offers(const core::Backend& backend, Products products, const Config& wanted);

/// Fails, with a list of `offered`, unless `wanted` agrees with one of them.
void expect_offered(const core::Arguments& check, const Config& wanted,
                    const std::vector<Config>& offered, const char* name = "config");

}  // namespace nybl::ops
