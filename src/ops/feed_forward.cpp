// Composes `swiglu` and `moe` from a back end's products.
#include "nybl/feed_forward.h"

#include <algorithm>

#include "core/arena.h"
#include "core/describe.h"
#include "ops/product.h"
#include "ops/tuning.h"

namespace nybl {
namespace {

using core::Arena;
using core::Arguments;
using core::Backend;
using core::FeedForwardProblem;
using core::MoeProblem;
using core::Purpose;

/// Gives `reader` its memory, and returns the same for the step that writes it.
core::MutableArray take_rows(Arena& arena, core::Matrix& reader) {
  constexpr int kRowAlignment = 128;  // A cache line, and more than TMA asks for.
  const int element = core::byte_size(reader.dtype);
  const std::int64_t row_bytes = core::round_up(reader.cols * element, kRowAlignment);
  void* const data = arena.take(reader.rows * row_bytes);
  reader.values = {data, reader.dtype, 0, row_bytes / element, 1};
  return {data, reader.dtype, 0, row_bytes / element, 1};
}

std::vector<Config> shared_configs(const Backend& backend, const FeedForwardProblem& p) {
  std::vector<Config> both = ops::configs(backend, p.gated);
  const std::vector<Config> down = ops::configs(backend, p.down);
  std::erase_if(both, [&](const Config& config) { return !core::is_offered(config, down); });
  return both;
}

void settle_config(const Arguments& check, FeedForwardProblem& p) {
  const Config& wanted = p.gated.options.config;
  if (wanted == Config{}) return ops::apply_tuning(check, {&p.gated, &p.down});
  const Backend& backend = check.backend();
  if (ops::offers(backend, p.gated, wanted) && ops::offers(backend, p.down, wanted)) return;
  ops::expect_offered(check, wanted, shared_configs(backend, p));
}

std::size_t scratch_size(const Backend& backend, const FeedForwardProblem& p) {
  return std::max(ops::workspace_size(backend, p.gated), ops::workspace_size(backend, p.down));
}

/// A checked call. Its workspace holds the intermediates, then the back end's scratch, which the
/// steps use in turn.
class Swiglu {
 public:
  Swiglu(Arguments& check, const SwigluArgs& args, const Options& options, Buffer workspace)
      : problem_(core::describe(check, args, options)),
        backend_(check.backend()),
        arena_(workspace) {
    settle_config(check, problem_);
    if (core::is_empty(problem_.gated.x)) return;
    problem_.gated.out = take_rows(arena_, problem_.down.x);
    scratch_ = arena_.take_buffer(scratch_size(backend_, problem_));
  }

  std::size_t workspace_size() const { return arena_.size(); }

  void run(core::Call call) const {
    if (core::is_empty(problem_.gated.x)) return;
    call.workspace = scratch_;
    ops::run(backend_, problem_.gated, call);
    ops::run(backend_, problem_.down, call);
  }

 private:
  FeedForwardProblem problem_;
  const Backend& backend_;
  Arena arena_;
  Buffer scratch_;
};

class Moe {
 public:
  Moe(Arguments& check, const MoeArgs& args, const Options& options, Buffer workspace)
      : problem_(core::describe(check, args, options)),
        backend_(check.backend()),
        arena_(workspace) {
    settle_config(check, problem_.experts);
    if (selects_nothing()) {
      scratch_ = arena_.take_buffer(ops::workspace_size(backend_, zeros()));
      return;
    }
    auto& [dispatch, experts, combine] = problem_;
    dispatch.ends = arena_.take<std::int32_t>(dispatch.experts);
    dispatch.sorted_row = arena_.take<std::int32_t>(experts.gated.m());
    dispatch.sorted_x = take_rows(arena_, experts.gated.x);
    experts.gated.ends = experts.down.ends = {dispatch.ends, DType::i32, 0, 0, 1};
    experts.gated.out = take_rows(arena_, experts.down.x);
    // The first product is done with the sorted rows, so the second one overwrites them.
    experts.down.out = dispatch.sorted_x;
    combine.sorted_y = experts.gated.x.values;
    combine.sorted_row = dispatch.sorted_row;
    const std::size_t sorting = backend_.workspace_size(dispatch);
    scratch_ = arena_.take_buffer(std::max(sorting, scratch_size(backend_, experts)));
  }

  std::size_t workspace_size() const { return arena_.size(); }

  void run(core::Call call) const {
    call.workspace = scratch_;
    if (selects_nothing()) {
      ops::run(backend_, zeros(), call);
      return;
    }
    backend_.dispatch(problem_.dispatch, call);
    ops::run(backend_, problem_.experts.gated, call);
    ops::run(backend_, problem_.experts.down, call);
    backend_.combine(problem_.combine, call);
  }

 private:
  bool selects_nothing() const {
    return problem_.dispatch.experts == 0 || core::is_empty(problem_.experts.gated.x);
  }

  core::GemmProblem zeros() const {
    return ops::zero_fill(problem_.combine.out, problem_.combine.tokens, problem_.combine.features);
  }

  MoeProblem problem_;
  const Backend& backend_;
  Arena arena_;
  Buffer scratch_;
};

}  // namespace

void swiglu(const SwigluArgs& args, const Context& context, const Options& options) {
  Arguments check("swiglu", Purpose::call);
  const Swiglu plan(check, args, options, context.workspace);
  plan.run(check.finish(context, plan.workspace_size()));
}

std::size_t workspace_size(const SwigluArgs& args, const Options& options) {
  Arguments check("swiglu", Purpose::query);
  return Swiglu(check, args, options, {}).workspace_size();
}

std::vector<Config> configs(const SwigluArgs& args) {
  Arguments check("swiglu", Purpose::query);
  const FeedForwardProblem problem = core::describe(check, args, {});
  return shared_configs(check.backend(), problem);
}

void moe(const MoeArgs& args, const Context& context, const Options& options) {
  Arguments check("moe", Purpose::call);
  const Moe plan(check, args, options, context.workspace);
  plan.run(check.finish(context, plan.workspace_size()));
}

std::size_t workspace_size(const MoeArgs& args, const Options& options) {
  Arguments check("moe", Purpose::query);
  return Moe(check, args, options, {}).workspace_size();
}

std::vector<Config> configs(const MoeArgs& args) {
  Arguments check("moe", Purpose::query);
  const MoeProblem problem = core::describe(check, args, {});
  return shared_configs(check.backend(), problem.experts);
}

void route(const RouteArgs& args, Stream stream) {
  Arguments check("route", Purpose::call);
  const core::RouteProblem problem = core::describe(check, args);
  const core::Call call = check.finish({stream});
  if (problem.tokens > 0 && problem.top_k > 0) check.backend().route(problem, call);
}

}  // namespace nybl
