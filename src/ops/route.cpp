#include "core/describe.h"
#include "nybl/feed_forward.h"

namespace nybl {

void route(const RouteArgs& args, Stream stream) {
  core::Arguments check("route", core::Purpose::call);
  const core::RouteProblem problem = core::describe(check, args);
  const core::Call call = check.finish({stream});
  if (problem.tokens > 0 && problem.top_k > 0) check.backend().route(problem, call);
}

}  // namespace nybl
