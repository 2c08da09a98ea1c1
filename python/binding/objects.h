// Reading Python objects, and saying what is wrong with them. All of the binding needs the GIL.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <initializer_list>
#include <string>
#include <string_view>
#include <type_traits>

#include "nybl/error.h"

namespace nybl::python {

namespace nb = nanobind;

inline nb::object checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

/// A name that is made into a Python string once, and not at every look-up.
class Attribute {
 public:
  constexpr explicit Attribute(const char* name) : name_(name) {}

  const char* name() const { return name_; }
  nb::object of(nb::handle self) const { return checked(PyObject_GetAttr(self.ptr(), key())); }
  /// Invalid if there is no such attribute.
  nb::object find(nb::handle self) const { return nb::getattr(self, key(), nb::handle()); }
  /// Also where a class forbids it, as a frozen dataclass does.
  void set(nb::handle self, nb::handle value) const {
    if (PyObject_GenericSetAttr(self.ptr(), key(), value.ptr()) != 0) throw nb::python_error();
  }

 private:
  PyObject* key() const {
    if (key_ == nullptr) key_ = checked(PyUnicode_InternFromString(name_)).release().ptr();
    return key_;
  }

  const char* name_;
  mutable PyObject* key_ = nullptr;
};

struct ArgumentName {
  const char* operation;
  const char* argument;
  int index = -1;  ///< In a list.

  std::string text() const {
    std::string name = argument;
    return index < 0 ? name : name.append("[").append(std::to_string(index)).append("]");
  }

  [[noreturn]] void reject(std::string_view expected, std::string_view got) const {
    throw Error(std::string(operation) + ": " + text() + ": expected " + std::string(expected) +
                ", got " + std::string(got));
  }

  [[noreturn]] void reject(std::string_view expected, nb::handle got) const {
    reject(expected, std::string_view(nb::repr(got).c_str()));
  }
};

template <class Number>
Number number(nb::handle value, const ArgumentName& name) {
  std::conditional_t<std::is_floating_point_v<Number>, double, Number> result{};
  if (!nb::try_cast(value, result)) {
    name.reject(std::is_same_v<Number, bool> ? "True or False"
                : std::is_integral_v<Number> ? "an integer"
                                             : "a number",
                value);
  }
  return static_cast<Number>(result);
}

/// The position of `value` among `words`, which are in the order of their enum.
template <class Enum>
Enum choice(nb::handle value, const ArgumentName& name,
            std::initializer_list<std::string_view> words) {
  std::string_view word;
  const auto* found = nb::try_cast(value, word) ? std::ranges::find(words, word) : words.end();
  if (found == words.end()) {
    std::string expected;
    for (const std::string_view known : words) {
      expected.append(expected.empty() ? "one of '" : ", '").append(known).append("'");
    }
    name.reject(expected, value);
  }
  return static_cast<Enum>(found - words.begin());
}

}  // namespace nybl::python
