#pragma once

#include <stdexcept>

#include "nybl/export.h"

namespace nybl {

/// A bad argument, or a failure of the device's runtime. Bad arguments leave outputs untouched.
class NYBL_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace nybl
