// The workload for `gemm_list`. Its data are small integers, so that FP32 sums are exact.
#include <cmath>

#include "cli/workload.h"
#include "nybl/gemm.h"

namespace nybl::cli {
namespace {

DeviceListProblem as_plain_data(const ListProblem& problem) {
  const auto& [x, w, out, alpha, beta] = problem;
  return {.x = x.data,
          .w = w.data,
          .out = out.data,
          .x_strides = {x.strides[0], x.strides[1]},
          .w_strides = {w.strides[0], w.strides[1]},
          .out_strides = {out.strides[0], out.strides[1]},
          .m = static_cast<std::int32_t>(x.shape[0]),
          .n = static_cast<std::int32_t>(w.shape[0]),
          .k = static_cast<std::int32_t>(x.shape[1]),
          .alpha = alpha,
          .beta = beta};
}

class ListWorkload final : public Workload {
 public:
  ListWorkload(const ListRequest& request, const Settings& settings)
      : request_(request), device_(settings.device), random_(settings.seed) {
    for (const auto& [m, n, k] : request.problems) {
      if (request.on_device) check_alignment({m, n, k});
      problems_.push_back({.extents = {m, n, k},
                           .x = Input(Matrix(draw(request.in, {m, k}, request.x_order)), device_),
                           .w = Input(Matrix(draw(request.in, {n, k}, request.w_order)), device_),
                           .out = OwnedTensor(request.out, {m, n}, device_, request.out_order),
                           .addend = request.beta != 0
                                         ? draw(request.out, {m, n}, request.out_order)
                                         : OwnedTensor()});
    }
  }

  Summary summary() const override {
    Summary summary{.operation = "gemm_list",
                    .sizes = {{"problems", std::ssize(problems_)}},
                    .types = {request_.in, request_.in, request_.out}};
    for (const auto& [extents, x, w, out, addend] : problems_) {
      summary.flops += 2.0 * extents.m * extents.n * extents.k;
      summary.activation_bytes += x.host().bytes() + out.memory().size() + addend.memory().size();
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

  TuningKey tuning_key(const Options& /*options*/) override {
    throw Error("the tuning table has no rows for lists of problems");
  }

  support::Work call(int copy, const Context& context, const Options& options) override {
    if (!request_.on_device) {
      return [=, problems = list(copy)] { gemm_list(GemmListArgs{problems}, context, options); };
    }
    std::vector<DeviceListProblem> entries;
    for (const ListProblem& problem : list(copy)) entries.push_back(as_plain_data(problem));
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
        out.write(problem.addend.memory().data(), out.size());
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
                         kCheckBudget / std::ssize(problems_), random_);
      apply_alpha_and_beta(sample, problem.addend.view());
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
    OwnedTensor addend;  ///< What `out` holds before a call, if beta is not 0.
  };

  OwnedTensor draw(DType dtype, const Shape& shape, Order order) {
    OwnedTensor tensor(dtype, shape, {}, order);
    random_.fill_integers(tensor, -2, 1);
    return tensor;
  }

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
  Random random_;
  std::vector<Problem> problems_;
};

}  // namespace

std::unique_ptr<Workload> make_workload(const ListRequest& request, const Settings& settings) {
  return std::make_unique<ListWorkload>(request, settings);
}

}  // namespace nybl::cli
