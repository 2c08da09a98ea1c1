#include "cli/router.h"

#include <algorithm>

#include "nybl/reference.h"

namespace nybl::cli {

Router::Router(std::int64_t tokens, const RoutedRows& rows, Random& random) {
  const OwnedTensor scores(DType::f32, {tokens, rows.experts});
  for (std::int64_t expert = 0; expert < rows.experts; ++expert) {
    const double popularity = 0.5 * random.normal();
    for (std::int64_t token = 0; token < tokens; ++token) {
      support::set(scores.view(), {token, expert}, popularity + random.normal());
    }
  }
  const OwnedTensor chosen(DType::i32, {tokens, rows.top_k});
  const OwnedTensor shares(DType::f32, {tokens, rows.top_k});
  reference::route({.logits = scores.view(),
                    .ids = chosen.view(),
                    .weights = shares.view(),
                    .routing = rows.routing});
  logits = Matrix(scores);
  ids = Matrix(chosen);
  weights = Matrix(shares);
  rows_per_expert.resize(rows.experts);
  for (const double id : support::values(chosen.view())) ++rows_per_expert.at(static_cast<int>(id));
}

std::int64_t Router::used_experts() const {
  return std::ssize(rows_per_expert) -
         std::count(rows_per_expert.begin(), rows_per_expert.end(), 0);
}

}  // namespace nybl::cli
