// nybl._C: each function takes the arguments of the torch operator of the same name, so that it is
// both the eager call and that operator's kernel.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstddef>
#include <string>
#include <variant>
#include <vector>

#include "arguments.h"
#include "nybl/nybl.h"
#include "torch_runtime.h"

namespace nybl::python {
namespace {

// Each of these reads an operation's arguments. Members are initialised in the order written.

struct Gemm {
  static constexpr const char* kName = "gemm";
  MutableTensor out;
  GemmArgs args;

  explicit Gemm(Arguments& in)
      : out(in.tensor("out")),
        args{in.operand("x"), in.operand("w"), out, in.optional_tensor("bias")} {}
  void run(const Context& context, const Options& options) const { gemm(args, context, options); }
};

struct GroupedGemm {
  static constexpr const char* kName = "grouped_gemm";
  MutableTensor out;
  GroupedGemmArgs args;

  explicit GroupedGemm(Arguments& in)
      : out(in.tensor("out")),
        args{in.operand("x"), in.operand("w"), in.tensor("ends"), out, in.optional_tensor("bias")} {
  }
  void run(const Context& context, const Options& options) const {
    grouped_gemm(args, context, options);
  }
};

struct GemmList {
  static constexpr const char* kName = "gemm_list";
  std::vector<ListProblem> problems;
  MutableTensor out;
  GemmListArgs args;

  explicit GemmList(Arguments& in)
      : problems(in.list_problems()),
        out(problems.empty() ? MutableTensor() : problems.front().out),
        args{problems} {}
  void run(const Context& context, const Options& options) const {
    gemm_list(args, context, options);
  }
};

struct Swiglu {
  static constexpr const char* kName = "swiglu";
  MutableTensor out;
  SwigluArgs args;

  explicit Swiglu(Arguments& in)
      : out(in.rows("out")), args{in.rows("x"), in.feed_forward(), out} {}
  void run(const Context& context, const Options& options) const { swiglu(args, context, options); }
};

struct Moe {
  static constexpr const char* kName = "moe";
  MutableTensor out;
  MoeArgs args;

  explicit Moe(Arguments& in)
      : out(in.tensor("out")),
        args{in.tensor("x"), in.feed_forward(), in.tensor("ids"), in.tensor("weights"), out} {}
  void run(const Context& context, const Options& options) const { moe(args, context, options); }
};

nb::tuple to_fields(const Config& config) {
  nb::object cluster = nb::none();
  if (config.cluster) {
    cluster = nb::make_tuple(config.cluster->m, config.cluster->n);
  }
  nb::object update = nb::none();
  if (config.tensormap_update) {
    update = nb::str(*config.tensormap_update == TensormapUpdate::smem ? "smem" : "gmem");
  }
  return nb::make_tuple(config.tile_m, config.tile_n, config.tile_k, config.split_k, cluster,
                        update);
}

/// Defines `<name>` and `<name>_configs`.
template <class Product>
void define_product(nb::module_& module) {
  module.def(Product::kName, [](const nb::args& values) {
    Arguments in(Product::kName, values);
    const Product product(in);
    const Options options = in.options();
    const Workspace workspace(product.out.device, workspace_size(product.args, options));
    const nb::gil_scoped_release unlocked;
    product.run(workspace.context(), options);
  });
  module.def((std::string(Product::kName) + "_configs").c_str(), [](const nb::args& values) {
    Arguments in(Product::kName, values);
    nb::list fields;
    for (const Config& config : configs(Product(in).args)) {
      fields.append(to_fields(config));
    }
    return fields;
  });
}

/// N, if `w` is a matrix.
std::optional<std::int64_t> features_of(const Operand& w) {
  const auto rows = [](const auto& matrix) {
    return matrix.rank == 2 ? std::optional(matrix.shape[0]) : std::nullopt;
  };
  if (const auto* q = std::get_if<MXFP4>(&w)) return rows(q->codes);
  return std::holds_alternative<Tensor>(w) ? rows(std::get<Tensor>(w)) : rows(std::get<Packed>(w));
}

/// The usual eager `gemm`, which decoding waits on. It takes x, w, bias and the options, and
/// allocates the result. It returns None unless x is floats that it can take as rows.
nb::object new_gemm(const nb::args& values) {
  if (!is_tensor(values[0])) return nb::none();
  Description tensor = describe(values[0], {"gemm", "x"});
  const std::optional<MutableTensor> x = rows_of(tensor);
  Arguments in("gemm", values, 1);
  const Operand w = in.operand("w");
  const std::optional<std::int64_t> features = features_of(w);
  const bool is_float =
      tensor.dtype == DType::bf16 || tensor.dtype == DType::f16 || tensor.dtype == DType::f32;
  if (!x || !is_float || !features) return nb::none();

  tensor.shape.back() = *features;
  nb::object result = new_tensor_like(values[0], tensor);
  const MutableTensor out(tensor.data, x->dtype, x->device, {x->shape[0], *features});
  const GemmArgs args{Tensor(*x), w, out, in.optional_tensor("bias")};
  const Options options = in.options();
  const Workspace workspace(x->device, workspace_size(args, options));
  {
    const nb::gil_scoped_release unlocked;
    gemm(args, workspace.context(), options);
  }
  return result;
}

/// Calls `launch` with the current stream of `device`, and lets other Python threads run meanwhile.
template <class Launch>
void on_current_stream(Device device, const Launch& launch) {
  Stream stream = enter_device(device);
  const nb::gil_scoped_release unlocked;
  launch(stream);
}

void run_route(const nb::args& values) {
  Arguments in("route", values);
  const MutableTensor ids = in.tensor("ids");
  const MutableTensor weights = in.tensor("weights");
  const RouteArgs args{in.tensor("logits"), ids, weights, in.optional_tensor("bias"), in.routing()};
  on_current_stream(ids.device, [&](Stream stream) { route(args, stream); });
}

void run_quantize(const nb::args& values) {
  Arguments in("quantize", values);
  const MutableMXFP4 out{in.tensor("codes"), in.tensor("scales")};
  const Tensor x = in.tensor("x");
  const Rounding rounding = in.rounding();
  on_current_stream(x.device, [&](Stream stream) { quantize(x, out, rounding, stream); });
}

void run_dequantize(const nb::args& values) {
  Arguments in("dequantize", values);
  const MutableTensor out = in.tensor("out");
  const MXFP4 q = std::get<MXFP4>(in.operand("q"));
  on_current_stream(out.device, [&](Stream stream) { dequantize(q, out, stream); });
}

std::size_t size_when_packed(const nb::args& values) {
  return packed_size(Arguments("pack", values).operand("w"));
}

void run_pack(const nb::args& values) {
  Arguments in("pack", values);
  const MutableTensor storage = in.tensor("storage");
  const Operand w = in.operand("w");
  const Buffer buffer{storage.data, static_cast<std::size_t>(storage.shape[0])};
  on_current_stream(storage.device, [&](Stream stream) { pack(w, buffer, stream); });
}

void run_unpack(const nb::args& values) {
  Arguments in("unpack", values);
  const MutableTensor out = in.tensor("out");
  const MutableTensor scales = in.tensor("scales");
  const Packed packed = std::get<Packed>(in.operand("p"));
  on_current_stream(out.device, [&](Stream stream) {
    if (packed.dtype == DType::mxfp4) {
      unpack(packed, MutableMXFP4{out, scales}, stream);
    } else {
      unpack(packed, out, stream);
    }
  });
}

bool any_differentiable(const nb::args& operands) {
  for (std::size_t i = 0; i < operands.size(); ++i) {
    if (is_differentiable(PyTuple_GET_ITEM(operands.ptr(), i))) return true;
  }
  return false;
}

nb::list describe_backends() {
  nb::list all;
  for (const BackendInfo& backend : backends()) {
    nb::list devices;
    for (const Device device : backend.devices) {
      devices.append(device.type == DeviceType::cpu ? std::string("cpu")
                                                    : "cuda:" + std::to_string(device.index));
    }
    all.append(nb::make_tuple(backend.name, backend.built, devices, backend.description));
  }
  return all;
}

void define_module(nb::module_& module) {
  import_torch();
  const nb::exception<Error> error(module, "Error", PyExc_ValueError);
  error.attr("__module__") = "nybl";
  error.attr("__doc__") = "A bad argument, or a failure of the device's runtime.";

  define_product<Gemm>(module);
  define_product<GroupedGemm>(module);
  define_product<GemmList>(module);
  define_product<Swiglu>(module);
  define_product<Moe>(module);
  module.def("new_gemm", new_gemm);
  module.def("route", run_route);
  module.def("quantize", run_quantize);
  module.def("dequantize", run_dequantize);
  module.def("packed_size", size_when_packed);
  module.def("pack", run_pack);
  module.def("unpack", run_unpack);
  module.def("any_differentiable", any_differentiable);
  module.def("backends", describe_backends);
  module.def("load_tuning", load_tuning);
  module.def("clear_tuning", clear_tuning);
  module.def("version", version);
}

}  // namespace
}  // namespace nybl::python

// NOLINTNEXTLINE: the names and the by-value parameter are nanobind's.
NB_MODULE(_C, module) { nybl::python::define_module(module); }
