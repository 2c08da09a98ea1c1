#include "arguments.h"

#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <numeric>
#include <string>
#include <type_traits>

namespace nybl::python {
namespace {

enum class Layout : std::uint8_t { strided, preshuffled, bf16, f16, f32, mxfp4 };

DType packed_dtype(Layout layout) {
  switch (layout) {
    case Layout::bf16:
      return DType::bf16;
    case Layout::f16:
      return DType::f16;
    case Layout::f32:
      return DType::f32;
    default:
      return DType::mxfp4;
  }
}

/// Whether a tensor is in row-major order with no gaps.
bool is_dense(const Description& tensor) {
  if (std::ranges::count(tensor.shape, 0) > 0) return true;
  std::int64_t step = 1;
  for (std::size_t dim = tensor.shape.size(); dim-- > 0; step *= tensor.shape[dim]) {
    if (tensor.shape[dim] != 1 && tensor.strides[dim] != step) return false;
  }
  return true;
}

MutableTensor view_of(const Description& tensor) {
  MutableTensor view;
  view.data = tensor.data;
  view.dtype = tensor.dtype;
  view.device = tensor.device;
  view.rank = static_cast<int>(tensor.shape.size());
  std::ranges::copy(tensor.shape, view.shape.begin());
  std::ranges::copy(tensor.strides, view.strides.begin());
  return view;
}

MutableTensor view_of(nb::handle tensor, const ArgumentName& name) {
  const Description found = describe(tensor, name);
  if (found.shape.size() > kMaxRank) name.reject("at most 3 dimensions", tensor.attr("shape"));
  return view_of(found);
}

}  // namespace

std::optional<MutableTensor> rows_of(const Description& tensor) {
  const std::vector<std::int64_t>& shape = tensor.shape;
  if (shape.size() == 2) return view_of(tensor);
  if (shape.empty() || !is_dense(tensor)) return std::nullopt;
  const std::int64_t rows =
      std::accumulate(shape.begin(), shape.end() - 1, std::int64_t{1}, std::multiplies());
  return MutableTensor(tensor.data, tensor.dtype, tensor.device, {rows, shape.back()});
}

nb::handle Arguments::next() {
  if (position_ == values_.size()) {
    throw Error(std::string(operation_) + ": too few arguments");
  }
  return PyTuple_GET_ITEM(values_.ptr(), position_++);
}

template <class Number>
Number Arguments::number(nb::handle value, std::string_view name) const {
  Number result{};
  if (!nb::try_cast(value, result)) {
    const char* expected = std::is_same_v<Number, bool> ? "True or False"
                           : std::is_integral_v<Number> ? "an integer"
                                                        : "a number";
    ArgumentName{operation_, name}.reject(expected, value);
  }
  return result;
}

template <class Enum>
Enum Arguments::choice(std::string_view name, std::initializer_list<std::string_view> words) {
  const nb::handle value = next();
  std::string_view word;
  const auto* found = nb::try_cast(value, word) ? std::ranges::find(words, word) : words.end();
  if (found == words.end()) {
    std::string expected;
    for (const std::string_view known : words) {
      expected.append(expected.empty() ? "one of '" : ", '").append(known).append("'");
    }
    ArgumentName{operation_, name}.reject(expected, value);
  }
  return static_cast<Enum>(found - words.begin());
}

MutableTensor Arguments::tensor(std::string_view name) {
  return view_of(next(), {operation_, name});
}

MutableTensor Arguments::rows(std::string_view name) {
  const nb::handle value = next();
  const std::optional<MutableTensor> rows = rows_of(describe(value, {operation_, name}));
  return rows ? *rows : view_of(value, {operation_, name});
}

std::optional<Tensor> Arguments::optional_tensor(std::string_view name) {
  const nb::handle value = next();
  if (value.is_none()) {
    return std::nullopt;
  }
  return view_of(value, {operation_, name});
}

Operand Arguments::operand(std::string_view name) {
  const nb::handle values = next();
  const std::optional<Tensor> scales = optional_tensor(name);
  const auto layout =
      choice<Layout>(name, {"strided", "preshuffled", "packed torch.bfloat16",
                            "packed torch.float16", "packed torch.float32", "packed mxfp4"});
  const nb::handle packed_shape = next();
  if (scales) {
    return MXFP4{view_of(values, {operation_, name}), *scales, layout == Layout::preshuffled};
  }
  if (layout == Layout::strided) {
    return Tensor(view_of(values, {operation_, name}));
  }
  const Description storage = describe(values, {operation_, name});
  Packed packed{storage.data, packed_dtype(layout), storage.device};
  for (const nb::handle size : packed_shape) {
    packed.shape.at(packed.rank++) = nb::cast<std::int64_t>(size);
  }
  return packed;
}

FeedForward Arguments::feed_forward() {
  FeedForward ffn{operand("gate"),
                  operand("up"),
                  operand("down"),
                  optional_tensor("gate_bias"),
                  optional_tensor("up_bias"),
                  optional_tensor("down_bias")};
  ffn.activation.alpha = static_cast<float>(number<double>(next(), "alpha"));
  if (const nb::handle limit = next(); !limit.is_none()) {
    ffn.activation.limit = static_cast<float>(number<double>(limit, "limit"));
  }
  ffn.activation.up_offset = static_cast<float>(number<double>(next(), "up_offset"));
  return ffn;
}

std::vector<ListProblem> Arguments::list_problems() {
  const std::array<nb::handle, 5> lists{next(), next(), next(), next(), next()};
  const auto& [outs, xs, ws, alphas, betas] = lists;
  std::vector<ListProblem> problems;
  for (std::size_t i = 0, count = nb::len(outs); i < count; ++i) {
    problems.push_back({view_of(xs[i], {operation_, "xs"}), view_of(ws[i], {operation_, "ws"}),
                        view_of(outs[i], {operation_, "out"}),
                        static_cast<float>(number<double>(alphas[i], "alpha")),
                        static_cast<float>(number<double>(betas[i], "beta"))});
  }
  return problems;
}

Rounding Arguments::rounding() {
  return choice<Rounding>("rounding", {"even", "floor", "rceil", "ceil"});
}

Routing Arguments::routing() {
  return {choice<Scoring>("scoring", {"softmax", "sigmoid", "sqrt_softplus"}),
          number<bool>(next(), "normalize"), static_cast<float>(number<double>(next(), "scale")),
          number<int>(next(), "groups"), number<int>(next(), "top_groups")};
}

Options Arguments::options() {
  return {choice<Precision>("precision", {"full", "fast"}), number<bool>(next(), "batch_invariant"),
          config()};
}

// The numbers are those of Config in nybl/_config.py, with 0 for a field that is left open.
Config Arguments::config() {
  const nb::handle numbers = next();
  if (nb::len(numbers) == 0) {
    return {};
  }
  const auto field = [&](std::size_t index) {
    const int value = number<int>(numbers[index], "config");
    return value == 0 ? std::nullopt : std::optional(value);
  };
  Config config{field(0), field(1), field(2), field(3)};
  if (const std::optional<int> cluster_m = field(4)) {
    config.cluster = Cluster{*cluster_m, field(5).value_or(1)};
  }
  if (const std::optional<int> update = field(6)) {
    config.tensormap_update = *update == 1 ? TensormapUpdate::smem : TensormapUpdate::gmem;
  }
  return config;
}

}  // namespace nybl::python
