// The workload for `gemm_list`. Its data are small integers, so that FP32 sums are exact.
#include <cmath>

#include "cli/workload.h"
#include "nybl/gemm.h"

namespace nybl::cli {
namespace {

class ListWorkload final : public Workload {
 public:
  ListWorkload(const ListRequest& request, const Settings& settings)
      : request_(request), device_(settings.device), supplier_(settings) {
    for (const auto& [m, n, k] : request.problems) {
      if (request.on_device) check_alignment({m, n, k});
      problems_.push_back({.extents = {m, n, k},
                           .x = supplier_.draw_integers(request.in, {m, k}, request.x_order),
                           .w = supplier_.draw_integers(request.in, {n, k}, request.w_order),
                           .out = supplier_.output(request.out, {m, n}, request.out_order)});
      if (request.beta == 0) continue;
      problems_.back().addend = supplier_.draw_integers(request.out, {m, n}, request.out_order);
    }
  }

  Summary summary() const override {
    Summary summary{.operation = "gemm_list",
                    .sizes = {{"problems", std::ssize(problems_)}},
                    .types = {request_.in, request_.in, request_.out}};
    for (const auto& [extents, x, w, out, addend] : problems_) {
      summary.flops += 2.0 * extents.m * extents.n * extents.k;
      summary.activation_bytes += x.host().bytes() + out.memory().size() + addend.host().bytes();
      summary.weight_bytes += w.host().bytes();
    }
    summary.stored_bytes = summary.weight_bytes;
    return summary;
  }

  std::vector<Config> configs() override { return nybl::configs(GemmListArgs{list(0)}); }

  std::size_t workspace_size(const Options& options) override {
    if (request_.on_device) return nybl::workspace_size(device_args(nullptr), options);
    return nybl::workspace_size(GemmListArgs{list(0)}, options);
  }

  std::vector<Step> explain(const Options& options) override {
    if (request_.on_device) throw Error("--explain: only the device knows a --device_list's sizes");
    return nybl::explain(GemmListArgs{list(0)}, options);
  }

  TuningKey tuning_key(const Options& /*options*/) override {
    throw Error("the tuning table has no rows for lists of problems");
  }

  support::Work call(int copy, const Context& context, const Options& options) override {
    if (!request_.on_device) {
      return [=, problems = list(copy)] { gemm_list(GemmListArgs{problems}, context, options); };
    }
    std::vector<DeviceListProblem> entries;
    for (const ListProblem& problem : list(copy))
      entries.push_back(support::as_plain_data(problem));
    const support::DeviceMemory memory(device_, entries.size() * sizeof(DeviceListProblem));
    memory.write(entries.data(), memory.size());
    return [=, this] { gemm_list(device_args(memory.data()), context, options); };
  }

  void reset() override {
    for (const Problem& problem : problems_) {
      const support::DeviceMemory& out = problem.out.memory();
      if (request_.beta == 0) {
        out.fill(kPoison);
      } else {
        out.write(problem.addend.host().tensor().data, out.size());
      }
    }
  }

  Expectation expect(Precision /*precision*/) override {
    Expectation expectation{.metric = Metric::difference, .tolerance = request_.tolerance};
    const auto is_small_integer = [](float value) {
      return value == std::trunc(value) && std::abs(value) <= 64;
    };
    if (!is_small_integer(request_.alpha) || !is_small_integer(request_.beta)) {
      expectation = {.tolerance = product_tolerance(request_.in, Precision::full, 0) +
                                  unit_roundoff(request_.out),
                     .typical = std::abs(request_.alpha) + std::abs(request_.beta)};
    }
    for (const Problem& problem : problems_) {
      const Sample sample =
          sample_product(problem.x.host(), problem.w.host(), 0, 0, problem.extents,
                         kCheckBudget / std::ssize(problems_), supplier_.random);
      apply_alpha_and_beta(sample, problem.addend.host().tensor());
      expectation.outputs.push_back({problem.out, {sample}});
    }
    return expectation;
  }

 private:
  struct Problem {
    Extents extents;
    Input x;
    Input w;
    OwnedTensor out;
    Input addend{};  ///< What `out` holds before a call, if beta is not 0.
  };

  /// The library cannot check a list that is on the device.
  void check_alignment(Extents extents) const {
    const auto [m, n, k] = extents;
    const std::int64_t x_run = request_.x_order == Order::row_major ? k : m;
    const std::int64_t w_run = request_.w_order == Order::row_major ? k : n;
    const std::int64_t out_run = request_.out_order == Order::row_major ? n : m;
    if (x_run % 8 != 0 || w_run % 8 != 0 || out_run % (request_.out == DType::f32 ? 4 : 8) != 0) {
      throw Error("--device_list: the contiguous extents of problem " +
                  std::to_string(problems_.size() + 1) + " must be multiples of 16 bytes");
    }
  }

  std::vector<ListProblem> list(int copy) {
    std::vector<ListProblem> result;
    result.reserve(problems_.size());
    for (Problem& problem : problems_) {
      result.push_back({problem.x.tensor(), problem.w.tensor(copy), problem.out.view(),
                        request_.alpha, request_.beta});
    }
    return result;
  }

  DeviceGemmListArgs device_args(const void* entries) const {
    return {.problems = static_cast<const DeviceListProblem*>(entries),
            .count = std::ssize(problems_),
            .in_dtype = request_.in,
            .out_dtype = request_.out,
            .device = device_};
  }

  void apply_alpha_and_beta(const Sample& sample, const Tensor& addend) const {
    for (std::int64_t row = 0; row < std::ssize(sample.rows); ++row) {
      for (std::int64_t col = 0; col < std::ssize(sample.cols); ++col) {
        double value = request_.alpha * support::get(sample.expected.view(), {row, col});
        if (request_.beta != 0) {
          value += request_.beta * support::get(addend, {sample.rows[row], sample.cols[col]});
        }
        support::set(sample.expected.view(), {row, col}, value);
      }
    }
  }

  ListRequest request_;
  Device device_;
  Supplier supplier_;
  std::vector<Problem> problems_;
};

}  // namespace

std::unique_ptr<Workload> make_workload(const ListRequest& request, const Settings& settings) {
  return std::make_unique<ListWorkload>(request, settings);
}

}  // namespace nybl::cli
