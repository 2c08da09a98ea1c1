#include "support/router.h"

#include <algorithm>
#include <numeric>

#include "nybl/reference.h"

namespace nybl::support {

Router::Router(std::int64_t tokens, const RouterSpec& spec, Random& random)
    : logits(OwnedTensor(DType::f32, {tokens, spec.experts})),
      ids(OwnedTensor(DType::i32, {tokens, spec.top_k})),
      weights(OwnedTensor(DType::f32, {tokens, spec.top_k})),
      ends(OwnedTensor(DType::i32, {spec.experts})),
      rows_per_expert(spec.experts) {
  for (std::int64_t expert = 0; expert < spec.experts; ++expert) {
    const double popularity = 0.5 * random.normal();
    for (std::int64_t token = 0; token < tokens; ++token) {
      set(logits.tensor(), {token, expert}, popularity + random.normal());
    }
  }
  reference::route({logits.tensor(), ids.tensor(), weights.tensor(), std::nullopt, spec.routing});
  for (const double id : values(ids.tensor())) ++rows_per_expert.at(static_cast<int>(id));
  std::partial_sum(rows_per_expert.begin(), rows_per_expert.end(),
                   static_cast<std::int32_t*>(ends.tensor().data));
}

std::int64_t Router::used_experts() const {
  return std::ssize(rows_per_expert) - std::ranges::count(rows_per_expert, 0);
}

}  // namespace nybl::support
