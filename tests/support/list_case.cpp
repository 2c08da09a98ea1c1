#include "tests/support/list_case.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <sstream>

#include "nybl/reference.h"

namespace nybl::test {
namespace {

Table evaluate(const Tensor& x, const Tensor& w, Table out, float alpha, float beta) {
  const ListProblem problem{x, w, out.view(), alpha, beta};
  reference::gemm_list({{&problem, 1}});
  return out;
}

}  // namespace

ListCase::ListCase(Device device, const ListSpec& spec) : Case(device), spec_(spec) {
  Random random(spec.problems.size());
  std::vector<DeviceListProblem> entries;
  for (const ProblemSpec& p : spec.problems) {
    Operands& o = operands_.emplace_back(
        Operands{TestMatrix(device, {.dtype = spec.in, .layout = p.x}, {p.m, p.k}),
                 TestMatrix(device, {.dtype = spec.in, .layout = p.w}, {p.n, p.k}),
                 TestTensor(device, spec.out, {p.m, p.n}, p.out), Table(p.m, p.n)});
    o.x.fill(spec.data, random);
    o.w.fill(spec.data, random);
    if (p.beta != 0) {
      for (double& value : o.initial.values) value = static_cast<double>(random.integer(-8, 8));
    }
    problems_.push_back({o.x.values().view(), o.w.values().view(), o.out.view(), p.alpha, p.beta});
    entries.push_back(support::as_plain_data(problems_.back()));
  }
  entries_ = GuardedMemory(device, std::span(entries).size_bytes(), 0, kBufferAlignment);
  entries_.write(entries.data());
  device_args_ = {reinterpret_cast<const DeviceListProblem*>(entries_.data()), std::ssize(entries),
                  spec.in, spec.out, device};
}

std::string ListCase::describe() const {
  std::ostringstream text;
  text << "gemm_list of " << spec_.problems.size() << (spec_.list_on_device ? " on the device" : "")
       << " in=" << name(spec_.in) << " out=" << name(spec_.out);
  for (const ProblemSpec& p :
       std::span(spec_.problems).first(std::min<std::size_t>(spec_.problems.size(), 8))) {
    text << "\n    M=" << p.m << " N=" << p.n << " K=" << p.k << " alpha=" << p.alpha
         << " beta=" << p.beta << " x(" << p.x << ") w(" << p.w << ") out(" << p.out << ')';
  }
  return text.str();
}

std::vector<Config> ListCase::configs() const { return nybl::configs(GemmListArgs{problems_}); }

std::size_t ListCase::workspace_size(const Options& options) const {
  return spec_.list_on_device ? nybl::workspace_size(device_args_, options)
                              : nybl::workspace_size(GemmListArgs{problems_}, options);
}

std::vector<Step> ListCase::explain(const Options& options) const {
  return nybl::explain(GemmListArgs{problems_}, options);
}

void ListCase::launch(const Context& context, const Options& options) const {
  if (spec_.list_on_device) return gemm_list(device_args_, context, options);
  // The caller's list need not outlive the call, even one that a graph captures.
  std::vector<ListProblem> temporary = problems_;
  gemm_list(GemmListArgs{temporary}, context, options);
  std::ranges::fill(temporary, ListProblem{});
}

void ListCase::redraw(Random& random) {
  for (const Operands& o : operands_) o.x.fill(spec_.data, random);
}

void ListCase::reset_outputs() const {
  for (std::size_t index = 0; index < operands_.size(); ++index) {
    const Operands& o = operands_[index];
    o.out.poison();
    if (problems_[index].beta == 0) continue;
    o.out.download();
    o.out.fill([&](const Dims& at) { return o.initial.at(at[0], at[1]); });
    o.out.upload();
  }
}

void ListCase::upload_inputs() {
  for (Operands& o : operands_) {
    o.x.upload();
    o.w.upload();
  }
}

bool ListCase::inputs_unchanged() const {
  return std::ranges::all_of(operands_,
                             [](const Operands& o) { return o.x.unchanged() && o.w.unchanged(); });
}

std::vector<TestTensor> ListCase::outputs() const {
  std::vector<TestTensor> result;
  result.reserve(operands_.size());
  for (const Operands& o : operands_) result.push_back(o.out);
  return result;
}

std::vector<Expected> ListCase::expect(Precision precision) const {
  std::vector<Expected> result(operands_.size());
  for (std::size_t index = 0; index < operands_.size(); ++index) {
    const Operands& o = operands_[index];
    const ProblemSpec& p = spec_.problems[index];
    Expected& expected = result[index];
    expected.want = evaluate(o.x.values().host(), o.w.values().host(), o.initial, p.alpha, p.beta);
    if (spec_.data != Data::normal && precision == Precision::full) continue;

    Table magnitudes = o.initial;
    for (double& value : magnitudes.values) value = std::abs(value);
    expected.slack = evaluate(o.x.magnitudes().view(), o.w.magnitudes().view(), magnitudes,
                              std::abs(p.alpha), std::abs(p.beta));
    const bool fast = precision == Precision::fast;
    for (double& slack : expected.slack.values) slack *= fast ? 0x1p-4 : summation_error(p.k);
    if (p.n >= 64 && p.k >= 64)
      expected.row_limit = (fast ? 4e-2 : 2e-5) + unit_roundoff(spec_.out);
  }
  return result;
}

}  // namespace nybl::test
