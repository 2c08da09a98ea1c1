#pragma once

#include <cstdint>

#include "cli/matrix.h"

namespace nybl::cli {

/// Random logits that favour some experts, as a trained router's do, and the reference's choice.
struct Router {
  Router() = default;
  Router(std::int64_t tokens, const RoutedRows& rows, Random& random);

  std::int64_t used_experts() const;

  Matrix logits;
  Matrix ids;
  Matrix weights;
  Indices rows_per_expert;
};

}  // namespace nybl::cli
