#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>
#include <optional>
#include <string_view>
#include <vector>

#include "nybl/nybl.h"
#include "torch_runtime.h"

namespace nybl::python {

/// A matrix as it is, or a dense [..., K] as [M, K].
std::optional<MutableTensor> rows_of(const Description& tensor);

/// Reads a call's arguments from left to right, in the order of its schema in nybl/_dispatch.py.
class Arguments {
 public:
  Arguments(std::string_view operation, const nb::tuple& values, std::size_t first = 0)
      : operation_(operation), values_(values), position_(first) {}

  MutableTensor tensor(std::string_view name);
  std::optional<Tensor> optional_tensor(std::string_view name);
  /// As `rows_of` where that works, and else as it is.
  MutableTensor rows(std::string_view name);
  Operand operand(std::string_view name);
  FeedForward feed_forward();
  std::vector<ListProblem> list_problems();
  Rounding rounding();
  Routing routing();
  Options options();

 private:
  nb::handle next();
  template <class Number>
  Number number(nb::handle value, std::string_view name) const;
  /// The position of the next argument among `words`, which are in the order of their enum.
  template <class Enum>
  Enum choice(std::string_view name, std::initializer_list<std::string_view> words);
  Config config();

  std::string_view operation_;
  const nb::tuple& values_;
  std::size_t position_;
};

}  // namespace nybl::python
