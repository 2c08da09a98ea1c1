#pragma once

#include <functional>
#include <string>
#include <type_traits>
#include <vector>

#include "tests/support/device_test.h"
#include "tests/support/test_tensor.h"

namespace nybl::test {

using Words = std::vector<std::string>;

inline Tensor& tensor(Operand& operand) { return std::get<Tensor>(operand); }

template <class Void>
void move_by_bytes(Void*& data, int bytes) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const char, char>;
  data = static_cast<Byte*>(data) + bytes;
}

/// Spoils a good call in one way at a time, and checks the message and that nothing was written.
template <class Args>
class Spoiler {
 public:
  using Call = std::function<void(const Args&)>;

  Spoiler(std::string operation, const Args& args, Call call, TestTensor out)
      : operation_(std::move(operation)),
        args_(args),
        call_(std::move(call)),
        out_(std::move(out)) {
    EXPECT_NO_THROW(call_(args_));
    out_.poison();
    out_.download();
  }

  void operator()(Words words, const std::function<void(Args&)>& spoil) const {
    Args bad = args_;
    spoil(bad);
    words[0] = operation_ + ": " + words[0];
    EXPECT_TRUE(fails_with([&] { call_(bad); }, words)) << words[0];
    EXPECT_TRUE(out_.unchanged()) << words[0];
  }

 private:
  std::string operation_;
  Args args_;
  Call call_;
  TestTensor out_;
};

}  // namespace nybl::test
