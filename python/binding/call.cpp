#include "call.h"

#include <algorithm>
#include <string>

#include "torch_modes.h"

namespace nybl::python {
namespace {

struct Hooks {
  nb::handle resolve, forbid_gradient;
};

Hooks hooks;

constexpr Attribute kDtype("dtype");
constexpr Attribute kFromDifferentiable("_from_differentiable");

template <class Items>
nb::list list_of(const Items& items) {
  nb::list list;
  for (const auto& item : items) list.append(item);
  return list;
}

std::string text(Sizes sizes) { return nb::repr(list_of(sizes)).c_str(); }

MutableTensor view_of(const Description& tensor, const ArgumentName& name) {
  if (tensor.shape.size() > kMaxRank) name.reject("at most 3 dimensions", text(tensor.shape));
  MutableTensor view;
  view.data = tensor.data;
  view.dtype = tensor.dtype;
  view.device = tensor.device;
  view.rank = static_cast<int>(tensor.shape.size());
  std::ranges::copy(tensor.shape, view.shape.begin());
  std::ranges::copy(tensor.strides, view.strides.begin());
  return view;
}

/// Empty if no one stride steps through the leading dimensions.
std::optional<MutableTensor> rows_of(const Description& tensor) {
  const bool is_empty = std::ranges::count(tensor.shape, 0) > 0;
  std::int64_t rows = 1;
  std::int64_t stride = tensor.shape.back();
  for (std::size_t dim = tensor.shape.size() - 1; dim-- > 0; rows *= tensor.shape[dim]) {
    if (tensor.shape[dim] == 1 || is_empty) continue;
    if (rows == 1) stride = tensor.strides[dim];
    if (tensor.strides[dim] != rows * stride) return std::nullopt;
  }
  return MutableTensor(tensor.data, tensor.dtype, tensor.device, {rows, tensor.shape.back()},
                       {stride, tensor.strides.back()});
}

bool needs_folding(const Description& tensor, Fold fold) {
  const std::size_t rank = tensor.shape.size();
  // The library reports a rank of 0.
  return fold != Fold::none && rank != 0 && rank != 2 && (rank != 3 || fold == Fold::rows);
}

bool is_expanded(const Description& tensor) {
  for (std::size_t dim = 0; dim < tensor.shape.size(); ++dim) {
    if (tensor.shape[dim] > 1 && tensor.strides[dim] == 0) return true;
  }
  return false;
}

}  // namespace

void set_hooks(nb::handle resolve, nb::handle forbid_gradient) {
  hooks = {resolve.inc_ref(), forbid_gradient.inc_ref()};
}

Call::Call(const char* operation, const nb::tuple& arguments)
    : operation_(operation),
      arguments_(arguments),
      records_gradients_(is_grad_enabled()),
      in_transform_(in_transform()) {
  constexpr std::size_t kUsualTensors = 16;
  kept_.reserve(kUsualTensors);
}

nb::handle Call::next() {
  if (position_ == arguments_.size()) throw Error(std::string(operation_) + ": too few arguments");
  return PyTuple_GET_ITEM(arguments_.ptr(), position_++);
}

nb::handle Call::keep(nb::object object) { return kept_.emplace_back(std::move(object)); }

Admitted Call::admit(nb::handle value, const ArgumentName& name, Access access, Fold fold) {
  if (!is_tensor(value)) name.reject("a tensor", value.type());
  const bool written = access == Access::write;
  Admitted admitted{keep(nb::borrow(value)), {}, {}};
  if (!is_plain(value) || in_transform_ || is_negated(value)) {
    admitted.tensor = keep(hooks.resolve(name.operation, name.text().c_str(), value, written));
    if (!is_tensor(admitted.tensor)) name.reject("a plain tensor", value.type());
  }
  admitted.description = describe(admitted.tensor, name);
  if (records_gradients_ && requires_grad(value)) {
    if (written && nb::cast<bool>(value.attr("is_leaf"))) {
      name.reject("a tensor that needs no gradient", "one that does");
    }
    differentiable_.push_back(value);
  }
  if (written) overwritten_.push_back(value);
  admitted.view = needs_folding(admitted.description, fold) ? folded(admitted, name, access)
                                                            : view_of(admitted.description, name);
  return admitted;
}

MutableTensor Call::folded(const Admitted& admitted, const ArgumentName& name, Access access) {
  if (const std::optional<MutableTensor> rows = rows_of(admitted.description)) return *rows;
  const nb::handle dense = keep(admitted.tensor.attr("detach")().attr("contiguous")());
  if (access == Access::write) {
    // The library finds every overlap, but it sees only the stand-in.
    if (is_expanded(admitted.description)) {
      name.reject("distinct elements", "strides " + text(admitted.description.strides));
    }
    staged_.emplace_back(admitted.tensor, dense);
  }
  return rows_of(describe(dense, name)).value();
}

std::optional<Tensor> Call::optional_input(nb::handle value, const char* argument) {
  if (value.is_none()) return std::nullopt;
  return admit(value, name(argument)).view;
}

Admitted Call::result(nb::handle out, nb::handle out_dtype, const Admitted& x, Sizes shape,
                      Fold fold) {
  const ArgumentName out_name = name("out");
  if (!out.is_none()) {
    Admitted given = admit(out, out_name, Access::write, fold);
    if (!std::ranges::equal(given.description.shape, shape)) {
      out_name.reject("shape " + text(shape), text(given.description.shape));
    }
    if (!out_dtype.is_none() && !out_dtype.is(kDtype.of(out))) {
      name("out_dtype")
          .reject("out's type, " + std::string(nb::str(kDtype.of(out)).c_str()), out_dtype);
    }
    given.tensor = out;
    return given;
  }
  nb::object dtype = out_dtype.is_none() ? kDtype.of(x.tensor) : nb::borrow(out_dtype);
  if (!is_float_type(dtype)) {
    if (!out_dtype.is_none()) name("out_dtype").reject("bfloat16, float16 or float32", out_dtype);
    dtype.reset();
  }
  const nb::handle tensor = keep(new_tensor(x.tensor, x.description.device, shape, dtype));
  if (!is_plain(tensor)) return admit(tensor, out_name, Access::write, fold);
  Admitted made{tensor, {}, {}};
  created_.push_back(made.tensor);
  made.description = describe(made.tensor, out_name);
  made.view = needs_folding(made.description, fold) ? rows_of(made.description).value()
                                                    : view_of(made.description, out_name);
  return made;
}

void Call::admit_origin(nb::handle operand) {
  if (records_gradients_ && kFromDifferentiable.of(operand).is(Py_True)) {
    differentiable_.push_back(keep(nb::borrow(operand)));
  }
}

void Call::finish() {
  for (const auto& [out, dense] : staged_) out.attr("detach")().attr("copy_")(dense);
  if (!overwritten_.empty()) note_writes(list_of(overwritten_));
  if (differentiable_.empty()) return;
  const nb::list sources = list_of(differentiable_);
  for (const auto* outputs : {&created_, &overwritten_}) {
    for (const nb::handle out : *outputs) hooks.forbid_gradient(operation_, out, *sources);
  }
}

}  // namespace nybl::python
