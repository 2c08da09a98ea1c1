#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "objects.h"
#include "torch_runtime.h"

namespace nybl::python {

/// Gives the binding `resolve` of nybl/_gate.py and `forbid_gradient` of nybl/_gradient.py.
void set_hooks(nb::handle resolve, nb::handle forbid_gradient);

enum class Access : std::uint8_t { read, write };

/// How a tensor of any rank becomes a view for the library.
enum class Fold : std::uint8_t {
  none,
  rows,      ///< [..., K] as [M, K], through a copy if no strides can express that.
  matrices,  ///< The same, but three dimensions stay.
};

/// A tensor that has passed the gate.
struct Admitted {
  nb::handle tensor;
  Description description;
  MutableTensor view;
};

/// One call from Python. It hands out the arguments from left to right, is the gate that every
/// tensor passes, and settles with autograd once the outputs are written.
class Call {
 public:
  Call(const char* operation, const nb::tuple& arguments);

  nb::handle next();
  ArgumentName name(const char* argument, int index = -1) const {
    return {operation_, argument, index};
  }

  Admitted admit(nb::handle value, const ArgumentName& name, Access access = Access::read,
                 Fold fold = Fold::none);
  Tensor input(const char* argument) { return admit(next(), name(argument)).view; }
  std::optional<Tensor> optional_input(nb::handle value, const char* argument);

  /// `out`, checked, or a new tensor beside `x` if that is None.
  Admitted result(nb::handle out, nb::handle out_dtype, const Admitted& x, Sizes shape, Fold fold);

  /// Notes an operand that was quantised or packed from a tensor that needs a gradient.
  void admit_origin(nb::handle operand);

  /// Call once the outputs are written.
  void finish();

 private:
  nb::handle keep(nb::object object);
  MutableTensor folded(const Admitted& admitted, const ArgumentName& name, Access access);

  const char* operation_;
  const nb::tuple& arguments_;
  std::size_t position_ = 0;
  bool records_gradients_;
  bool in_transform_;
  std::vector<nb::object> kept_;  ///< Other threads run during the call, and may drop these.
  std::vector<nb::handle> created_, overwritten_, differentiable_;
  std::vector<std::pair<nb::handle, nb::handle>> staged_;  ///< An output and its dense stand-in.
};

}  // namespace nybl::python
