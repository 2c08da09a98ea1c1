// `gemm`, `grouped_gemm`, `swiglu` and `moe`: each is checked, given its Config, and handed on.
#include <algorithm>
#include <cstdlib>
#include <string_view>
#include <type_traits>
#include <utility>

#include "core/arena.h"
#include "core/describe.h"
#include "nybl/explain.h"
#include "ops/tuning.h"

namespace nybl {
namespace {

using core::Arguments;
using core::Backend;
using core::BlockProblem;
using core::Call;
using core::GemmProblem;
using core::MoeProblem;
using core::Purpose;

constexpr const char* name_of(const GemmArgs&) { return "gemm"; }
constexpr const char* name_of(const GroupedGemmArgs&) { return "grouped_gemm"; }
constexpr const char* name_of(const SwigluArgs&) { return "swiglu"; }
constexpr const char* name_of(const MoeArgs&) { return "moe"; }

/// A product with nothing to sum, which is how a back end is told to write zeros.
GemmProblem zeros(const core::MutableArray& out, std::int64_t rows, std::int64_t cols) {
  const core::Array nothing{.dtype = DType::bf16};
  return {
      .x = {.rows = rows, .values = nothing}, .w = {.rows = cols, .values = nothing}, .out = out};
}

// Each calls `visit` with what the back end must do, if anything: it never sees an empty problem.

template <class Visit>
void with_work(const GemmProblem& p, Visit visit) {
  if (p.has_output()) visit(p.w.groups == 0 ? zeros(p.out, p.m(), p.n()) : p);
}

template <class Visit>
void with_work(const BlockProblem& p, Visit visit) {
  if (p.down.has_output()) visit(p);
}

template <class Visit>
void with_work(const MoeProblem& p, Visit visit) {
  const bool may_choose = p.choices.experts > 0 && p.choices.id_count > 0;
  if (may_choose && p.experts.down.has_output()) return visit(p);
  with_work(zeros(p.out, p.x.rows, p.x.cols), visit);
}

void start(const Backend& backend, const GemmProblem& p, const Call& call) {
  backend.gemm(p, call);
}
void start(const Backend& backend, const BlockProblem& p, const Call& call) {
  backend.feed_forward(p, call);
}

/// FP8 activations become BF16 at the start of the workspace.
core::MutableArray take_widened_x(const MoeProblem& p, core::Arena& arena) {
  const std::int64_t row = core::round_up(p.x.cols, 8);
  return {arena.take<std::uint16_t>(p.fp8_x ? p.x.rows * row : 0), DType::bf16, 0, row, 1};
}

void start(const Backend& backend, const MoeProblem& p, const Call& call) {
  if (!p.fp8_x) return backend.moe(p, call);
  core::Arena arena(call.workspace);
  const core::MutableArray x = take_widened_x(p, arena);
  if (call.dry_run != nullptr) {
    call.dry_run->push_back({.kernel = "dequantize"});
  } else {
    backend.dequantize(*p.fp8_x, x, call);
  }
  MoeProblem widened = p;
  widened.x.values = core::read_only(x);
  const std::size_t rest = call.workspace.bytes - std::min(arena.size(), call.workspace.bytes);
  backend.moe(widened, call.with({call.dry_run != nullptr ? nullptr : arena.take(0), rest}));
}

template <class Problem>
std::size_t bytes_for(const Backend& backend, const Problem& p) {
  core::Arena arena;
  if constexpr (std::is_same_v<Problem, MoeProblem>) take_widened_x(p, arena);
  return arena.size() + backend.workspace_size(p);
}

bool debugging() {
  const char* const value = std::getenv("NYBL_CHECK");  // NOLINT(concurrency-mt-unsafe)
  return value != nullptr && std::string_view(value) == "1";
}

void check_ends(const Arguments& check, const GemmProblem& problem, const Call& call) {
  if (call.device.type == DeviceType::cpu) {
    core::expect_ordered_ends(check, problem.ends, problem.w.groups, problem.m());
  } else if (debugging()) {
    std::vector<std::int32_t> ends(problem.w.groups);
    const auto* const source = static_cast<const std::int32_t*>(problem.ends.data);
    const std::int64_t run = problem.ends.col_stride == 1 ? problem.w.groups : 1;
    for (std::int64_t group = 0; group < problem.w.groups; group += run) {
      check.backend().read(source + problem.ends.offset(0, 0, group), &ends[group],
                           run * sizeof(std::int32_t), call);
    }
    core::expect_ordered_ends(check, {.data = ends.data(), .col_stride = 1}, problem.w.groups,
                              problem.m());
  }
}

template <class Args>
class Checked {
 public:
  Checked(const Args& args, const Options& options, Purpose purpose = Purpose::query)
      : check_(name_of(args), purpose), problem_(core::describe(check_, args, options)) {
    const auto all = products();
    const bool has_two = all.size() == 2 && options.down_config;
    expect_offered("config", ops::Products(all).first(has_two ? 1 : all.size()));
    if (has_two) expect_offered("down_config", ops::Products(all).last(1));
  }

  std::vector<Config> configs() { return ops::configs(check_.backend(), products()); }
  TuningKey tuning_key() { return ops::key_of(check_, *products().front()); }

  /// Enough with the tuning table and without, since it may change before the call.
  std::size_t workspace_size() {
    const std::size_t untuned = bytes();
    return tune() ? std::max(untuned, bytes()) : untuned;
  }

  void run(const Context& context) {
    if (tune() && !context.allocate && context.workspace.bytes < bytes()) use({});
    const Call call = check_.finish(context, bytes());
    if constexpr (std::is_same_v<Args, GroupedGemmArgs>) check_ends(check_, problem_, call);
    hand_on(call);
  }

  std::vector<Step> explain(Stream stream) {
    std::vector<Step> steps;
    tune();
    hand_on(check_.dry_run(stream, steps));
    return steps;
  }

 private:
  auto products() { return ops::products_of(problem_); }

  void use(const Config& config) {
    for (GemmProblem* product : products()) product->options.config = config;
  }

  bool tune() { return ops::tune(check_, products()); }

  void expect_offered(const char* name, ops::Products some) const {
    const Config& wanted = some.front()->options.config;
    if (wanted == Config{} || ops::offers(check_.backend(), some, wanted)) return;
    ops::expect_offered(check_, wanted, ops::configs(check_.backend(), some), name);
  }

  std::size_t bytes() const {
    const Backend& backend = check_.backend();
    std::size_t needed = 0;
    with_work(problem_, [&](const auto& work) { needed = bytes_for(backend, work); });
    return needed;
  }

  void hand_on(const Call& call) const {
    with_work(problem_, [&](const auto& work) { start(check_.backend(), work, call); });
  }

  Arguments check_;
  decltype(core::describe(check_, std::declval<Args>(), {})) problem_;
};

}  // namespace

// NOLINTBEGIN(bugprone-macro-parentheses)
#define NYBL_DEFINE_OPERATION(operation, Args)                                          \
  void operation(const Args& args, const Context& context, const Options& options) {    \
    Checked(args, options, Purpose::call).run(context);                                 \
  }                                                                                     \
  std::size_t workspace_size(const Args& args, const Options& options) {                \
    return Checked(args, options).workspace_size();                                     \
  }                                                                                     \
  std::vector<Config> configs(const Args& args) { return Checked(args, {}).configs(); } \
  std::vector<Step> explain(const Args& args, const Options& options, Stream stream) {  \
    return Checked(args, options).explain(stream);                                      \
  }                                                                                     \
  TuningKey tuning_key(const Args& args, const Options& options) {                      \
    return Checked(args, {options.precision}).tuning_key();                             \
  }
// NOLINTEND(bugprone-macro-parentheses)

NYBL_DEFINE_OPERATION(gemm, GemmArgs)
NYBL_DEFINE_OPERATION(grouped_gemm, GroupedGemmArgs)
NYBL_DEFINE_OPERATION(swiglu, SwigluArgs)
NYBL_DEFINE_OPERATION(moe, MoeArgs)

}  // namespace nybl
