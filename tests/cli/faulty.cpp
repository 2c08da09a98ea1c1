// Takes the place of the operations: computes with the reference, then commits the fault that the
// environment variable FAULT names.
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "nybl/reference.h"
#include "support/tensors.h"

namespace nybl {
namespace {

/// `out` is dense FP32.
void spoil(const MutableTensor& out) {
  const std::string_view fault = std::getenv("FAULT");
  const Dims last{out.shape[0] - 1, out.shape[1] - 1};
  if (fault == "last_element") support::set(out, last, support::get(out, last) * 1.5 + 1);
  if (fault == "unwritten") {
    float* middle = static_cast<float*>(out.data) + support::element_count(out) / 2 + 7;
    std::memset(middle, 0xFF, sizeof(float));
  }
}

}  // namespace

void gemm(const GemmArgs& args, const Context& /*context*/, const Options& /*options*/) {
  reference::gemm(args);
  spoil(args.out);
}

void grouped_gemm(const GroupedGemmArgs& args, const Context& /*context*/,
                  const Options& /*options*/) {
  reference::grouped_gemm(args);
  spoil(args.out);
}

void gemm_list(const GemmListArgs& args, const Context& /*context*/, const Options& /*options*/) {
  reference::gemm_list(args);
  spoil(args.problems.back().out);
}

void swiglu(const SwigluArgs& args, const Context& /*context*/, const Options& /*options*/) {
  reference::swiglu(args);
  spoil(args.out);
}

void moe(const MoeArgs& args, const Context& /*context*/, const Options& /*options*/) {
  reference::moe(args);
  spoil(args.out);
}

}  // namespace nybl
