#pragma once

#include <cstdint>

#include "nybl/feed_forward.h"
#include "support/matrix.h"

namespace nybl::support {

struct RouterSpec {
  std::int64_t experts = 0;
  std::int64_t top_k = 0;
  Routing routing{};
};

/// Random logits that favour some experts, as a trained router's do, and the reference's choice.
struct Router {
  Router() = default;
  Router(std::int64_t tokens, const RouterSpec& spec, Random& random);

  std::int64_t used_experts() const;

  Matrix logits;
  Matrix ids;
  Matrix weights;
  Matrix ends;  ///< For `grouped_gemm`, with a row for each token and choice.
  Indices rows_per_expert;
};

}  // namespace nybl::support
