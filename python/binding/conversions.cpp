#include <optional>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "operations.h"
#include "records.h"

namespace nybl::python {
namespace {

/// Calls `launch` with the current stream of `device`, and lets other Python threads run meanwhile.
template <class Launch>
void run_on(Call& call, Device device, const Launch& launch) {
  Stream stream = enter_device(device);
  {
    const nb::gil_scoped_release unlocked;
    launch(stream);
  }
  call.finish();
}

// These were admitted for writing.
MutableTensor writable(const Tensor& tensor) {
  MutableTensor view(const_cast<void*>(tensor.data), tensor.dtype, tensor.device, {});
  view.rank = tensor.rank;
  view.shape = tensor.shape;
  view.strides = tensor.strides;
  return view;
}
MutableMXFP4 writable(const MXFP4& q) { return {writable(q.codes), writable(q.scales)}; }
MutableScaled writable(const FP8& q) {
  return MutableFP8{writable(q.values), writable(q.scales), q.block};
}
MutableScaled writable(const NVFP4& q) {
  return MutableNVFP4{writable(q.codes), writable(q.scales), writable(q.global_scale)};
}
MutableScaled writable(const INT4& q) {
  return MutableINT4{writable(q.codes), writable(q.scales),
                     q.zeros ? std::optional(writable(*q.zeros)) : std::nullopt};
}

/// Calls `use` with whichever quantised operand `operand` holds.
template <class Use>
void visit_quantized(const Operand& operand, const ArgumentName& name, const Use& use) {
  std::visit(
      [&](const auto& held) {
        if constexpr (requires { held.scales; }) {
          use(held);
        } else {
          name.reject("a quantised operand", "a plain or packed one");
        }
      },
      operand);
}

void run_route(const nb::tuple& arguments) {
  Call call("route", arguments);
  const nb::handle out = call.next();
  RouteArgs args{call.input("logits"), call.admit(out[0], call.name("ids"), Access::write).view,
                 call.admit(out[1], call.name("weights"), Access::write).view};
  Routing& routing = args.routing;
  routing.scoring =
      choice<Scoring>(call.next(), call.name("scoring"), {"softmax", "sigmoid", "sqrt_softplus"});
  routing.normalize = number<bool>(call.next(), call.name("normalize"));
  args.bias = call.optional_input(call.next(), "bias");
  routing.scale = number<float>(call.next(), call.name("scale"));
  routing.groups = number<int>(call.next(), call.name("groups"));
  routing.top_groups = number<int>(call.next(), call.name("top_groups"));
  routing.group_score = choice<GroupScore>(call.next(), call.name("group_score"), {"top2", "max"});
  run_on(call, args.logits.device, [&](Stream stream) { route(args, stream); });
}

void run_quantize(const nb::tuple& arguments) {
  Call call("quantize", arguments);
  const nb::handle q = call.next();
  const Tensor x = call.admit(call.next(), call.name("x"), Access::read, Fold::matrices).view;
  const Matrix out = read_matrix(call, q, call.name("out"), Access::write, Fold::matrices);
  const auto rounding =
      choice<Rounding>(call.next(), call.name("rounding"), {"even", "floor", "rceil", "ceil"});
  run_on(call, x.device, [&](Stream stream) {
    visit_quantized(out.operand, call.name("out"), [&]<class Out>(const Out& held) {
      if constexpr (std::is_same_v<Out, MXFP4>) {
        quantize(x, writable(held), rounding, stream);
      } else {
        quantize(x, writable(held), stream);
      }
    });
  });
}

void run_dequantize(const nb::tuple& arguments) {
  Call call("dequantize", arguments);
  const nb::handle result = call.next();
  const Matrix q = read_matrix(call, call.next(), call.name("q"), Access::read, Fold::matrices);
  const MutableTensor out =
      call.admit(result, call.name("out"), Access::write, Fold::matrices).view;
  run_on(call, out.device, [&](Stream stream) {
    visit_quantized(q.operand, call.name("q"),
                    [&](const auto& held) { dequantize(held, out, stream); });
  });
}

/// Takes lists, so that no matrix of a FeedForward is overwritten before all have passed the gate.
void run_pack(const nb::tuple& arguments) {
  Call call("pack", arguments);
  const nb::handle outs = call.next();
  const nb::handle ws = call.next();
  std::vector<std::pair<Operand, Buffer>> jobs;
  Device device;
  for (std::size_t i = 0, count = nb::len(ws); i < count; ++i) {
    const Matrix w = read_matrix(call, ws[i], call.name("w"));
    const Matrix out = read_matrix(call, outs[i], call.name("out"), Access::write);
    if (i == 0) device = w.values.view.device;
    // A Buffer has no device, so the library cannot check this.
    if (w.values.view.device != device || out.values.view.device != device) {
      call.name("out").reject("the device of w", out.values.tensor.attr("device"));
    }
    jobs.emplace_back(w.operand, Buffer{out.values.view.data, out.packed_bytes});
  }
  run_on(call, device, [&](Stream stream) {
    for (const auto& [w, storage] : jobs) pack(w, storage, stream);
  });
}

void run_unpack(const nb::tuple& arguments) {
  Call call("unpack", arguments);
  const nb::handle result = call.next();
  const auto packed = std::get<Packed>(read_matrix(call, call.next(), call.name("p")).operand);
  const Operand out = read_matrix(call, result, call.name("out"), Access::write).operand;
  run_on(call, packed.device, [&](Stream stream) {
    const auto unpack_into = [&]<class Out>(const Out& held) {
      if constexpr (std::is_same_v<Out, Packed>) {
        throw Error("unpack: out: expected an unpacked operand, got a packed one");
      } else {
        unpack(packed, writable(held), stream);
      }
    };
    std::visit(unpack_into, out);
  });
}

}  // namespace

void define_conversions(nb::module_& module) {
  module.def("route", run_route);
  module.def("quantize", run_quantize);
  module.def("dequantize", run_dequantize);
  module.def("pack", run_pack);
  module.def("unpack", run_unpack);
}

}  // namespace nybl::python
