#include <nanobind/stl/string.h>

#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "operations.h"
#include "records.h"

namespace nybl::python {
namespace {

/// What the five have in common. Members are initialised, and so arguments read, in this order.
struct Product {
  static constexpr bool kHasIntermediates = false;

  explicit Product(Call& call) : out(call.next()), out_dtype(call.next()) {}

  MutableTensor make_result(Call& call, const Admitted& x, Sizes shape, Fold fold) {
    const Admitted made = call.result(out, out_dtype, x, shape, fold);
    result = nb::borrow(made.tensor);
    device = x.description.device;
    return made.view;
  }

  nb::handle out;
  nb::handle out_dtype;
  nb::object result;
  Device device;
};

/// x, w and the result of x·wᵀ, for `w` of `rank` dimensions.
struct MatrixProduct : Product {
  MatrixProduct(Call& call, std::size_t rank, Fold fold) : Product(call) {
    const nb::handle x_object = call.next();
    const Matrix rows = read_matrix(call, x_object, call.name("x"), Access::read, fold);
    if (std::holds_alternative<Packed>(rows.operand)) {
      call.name("x").reject("a tensor, MXFP4 or FP8", x_object.type());
    }
    const nb::handle w_object = call.next();
    const Matrix weights = read_matrix(call, w_object, call.name("w"));
    const auto* const packed = std::get_if<Packed>(&weights.operand);
    const Sizes sizes = packed != nullptr ? Sizes(packed->shape).first(packed->rank)
                                          : weights.values.description.shape;
    if (sizes.size() != rank) {
      call.name("w").reject(std::to_string(rank) + " dimensions", nb::list(w_object.attr("shape")));
    }
    const Sizes x_sizes = rows.values.description.shape;
    std::vector<std::int64_t> shape(x_sizes.begin(), x_sizes.end());
    if (!shape.empty()) shape.back() = sizes[rank - 2];  // The library reports a rank of 0.
    x = rows.operand;
    w = weights.operand;
    y = make_result(call, rows.values, shape, fold);
  }

  Operand x;
  Operand w;
  MutableTensor y;
};

struct Gemm : MatrixProduct {
  static constexpr const char* kName = "gemm";
  GemmArgs args;

  explicit Gemm(Call& call)
      : MatrixProduct(call, 2, Fold::rows),
        args{x, w, y, call.optional_input(call.next(), "bias")} {}
  void run(const Context& context, const Options& options) const { gemm(args, context, options); }
};

struct GroupedGemm : MatrixProduct {
  static constexpr const char* kName = "grouped_gemm";
  GroupedGemmArgs args;

  explicit GroupedGemm(Call& call)
      : MatrixProduct(call, 3, Fold::none),
        args{x, w, call.input("ends"), y, call.optional_input(call.next(), "bias")} {}
  void run(const Context& context, const Options& options) const {
    grouped_gemm(args, context, options);
  }
};

/// nybl/_gemm.py has checked that the lists are of one length.
struct GemmList : Product {
  static constexpr const char* kName = "gemm_list";
  std::vector<ListProblem> problems;
  GemmListArgs args;

  explicit GemmList(Call& call) : Product(call) {
    const auto [xs, ws, alphas, betas] =
        std::array{call.next(), call.next(), call.next(), call.next()};
    const auto matrix = [&](nb::handle list, const ArgumentName& name) {
      const Admitted found = call.admit(list[name.index], name);
      if (found.view.rank != 2) name.reject("2 dimensions", nb::list(found.tensor.attr("shape")));
      return found;
    };
    nb::list results;
    for (int i = 0, count = static_cast<int>(nb::len(xs)); i < count; ++i) {
      const Admitted x = matrix(xs, call.name("xs", i));
      const Admitted w = matrix(ws, call.name("ws", i));
      const nb::object given = out.is_none() ? nb::none() : nb::object(out[i]);
      const std::array shape{x.view.shape[0], w.view.shape[0]};
      const Admitted made = call.result(given, out_dtype, x, shape, Fold::none);
      problems.push_back({x.view, w.view, made.view,
                          number<float>(alphas[i], call.name("alpha", i)),
                          number<float>(betas[i], call.name("beta", i))});
      results.append(made.tensor);
      device = x.view.device;
    }
    result = std::move(results);
    args = {problems};
  }
  void run(const Context& context, const Options& options) const {
    gemm_list(args, context, options);
  }
};

struct Swiglu : Product {
  static constexpr const char* kName = "swiglu";
  static constexpr bool kHasIntermediates = true;
  SwigluArgs args;

  explicit Swiglu(Call& call) : Product(call) {
    const Admitted x = call.admit(call.next(), call.name("x"), Access::read, Fold::rows);
    args = {x.view, read_feed_forward(call), make_result(call, x, x.description.shape, Fold::rows)};
  }
  void run(const Context& context, const Options& options) const { swiglu(args, context, options); }
};

struct Moe : Product {
  static constexpr const char* kName = "moe";
  static constexpr bool kHasIntermediates = true;
  MoeArgs args;

  explicit Moe(Call& call) : Product(call) {
    const Admitted x = call.admit(call.next(), call.name("x"));
    args = {x.view,
            read_feed_forward(call),
            call.input("ids"),
            call.input("weights"),
            make_result(call, x, x.description.shape, Fold::none),
            call.optional_input(call.next(), "expert_map"),
            number<bool>(call.next(), call.name("weigh_input"))};
  }
  void run(const Context& context, const Options& options) const { moe(args, context, options); }
};

template <class Operation>
nb::object run(const nb::tuple& arguments) {
  settle_tuning();
  Call call(Operation::kName, arguments);
  const Operation operation(call);
  const Options options = read_options(call);
  {
    Workspace workspace(operation.device, Operation::kHasIntermediates);
    operation.run(workspace.context(), options);
  }
  call.finish();
  return operation.result;
}

template <class Operation>
nb::list list_steps(const nb::tuple& arguments) {
  settle_tuning();
  Call call(Operation::kName, arguments);
  const Operation operation(call);
  nb::list steps;
  for (const Step& step :
       explain(operation.args, read_options(call), enter_device(operation.device))) {
    steps.append(nb::make_tuple(step.kernel, step.tier, step.reduction, fields_of(step.config),
                                step.blocks, step.is_conditional, step.claims_tiles,
                                step.has_head_start));
  }
  return steps;
}

template <class Operation>
nb::list list_configs(const nb::tuple& arguments) {
  Call call(Operation::kName, arguments);
  nb::list fields;
  for (const Config& config : configs(Operation(call).args)) fields.append(fields_of(config));
  return fields;
}

template <class... Operations>
void define(nb::module_& module) {
  (module.def(Operations::kName, run<Operations>), ...);
  (module.def((std::string("explain_") + Operations::kName).c_str(), list_steps<Operations>), ...);
  (module.def((std::string("configs_") + Operations::kName).c_str(), list_configs<Operations>),
   ...);
}

}  // namespace

void define_products(nb::module_& module) {
  define<Gemm, GroupedGemm, GemmList, Swiglu, Moe>(module);
}

}  // namespace nybl::python
