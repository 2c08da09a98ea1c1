#include "records.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

namespace nybl::python {
namespace {

constexpr Attribute kBound("_bound");
constexpr Attribute kCodes("codes");
constexpr Attribute kScales("scales");
constexpr Attribute kPreshuffled("preshuffled");
constexpr Attribute kValueBytes("_values");
constexpr Attribute kScaleBytes("_scales");
constexpr Attribute kBlock("block");
constexpr Attribute kGlobalScale("global_scale");
constexpr Attribute kZeros("zeros");
constexpr Attribute kStorage("storage");
constexpr std::array kMatrices{Attribute("gate"), Attribute("up"), Attribute("down")};
constexpr std::array kBiases{Attribute("gate_bias"), Attribute("up_bias"), Attribute("down_bias")};

Matrix read_mxfp4(Call& call, nb::handle q, const ArgumentName& name, Access access, Fold fold) {
  const bool preshuffled = nb::cast<bool>(nb::bool_(kPreshuffled.of(q)));
  if (preshuffled) fold = Fold::none;  // Each matrix of scales has its own padding.
  const Admitted codes = call.admit(kCodes.of(q), name, access, fold);
  const Admitted scales = call.admit(kScales.of(q), name, access, fold);
  return {MXFP4{codes.view, scales.view, preshuffled}, codes};
}

Matrix read_fp8(Call& call, nb::handle q, const ArgumentName& name, Access access, Fold fold) {
  std::pair<int, int> sides;
  if (const nb::object given = kBlock.of(q); !nb::try_cast(given, sides)) {
    name.reject("a block of two integers", given);
  }
  const Block block{sides.first, sides.second};
  const Admitted values = call.admit(kValueBytes.of(q), name, access, fold);
  const Admitted scales = call.admit(kScales.of(q), name, access, fold);
  // Once they are folded into one matrix, a short block would run on into the next one's rows.
  const Sizes shape = values.description.shape;
  if (shape.size() > 2 && values.view.rank == 2 && block.rows > 1) {
    const std::int64_t rows = shape[shape.size() - 2];
    if (rows % block.rows != 0 && rows < values.view.shape[0]) {
      name.reject("blocks of one row, or whole blocks, as it has leading dimensions", q);
    }
  }
  return {FP8{values.view, scales.view, block}, values};
}

Matrix read_nvfp4(Call& call, nb::handle q, const ArgumentName& name, Access access, Fold fold) {
  const Admitted codes = call.admit(kCodes.of(q), name, access, fold);
  const Admitted scales = call.admit(kScaleBytes.of(q), name, access, fold);
  return {NVFP4{codes.view, scales.view, call.admit(kGlobalScale.of(q), name, access).view}, codes};
}

Matrix read_int4(Call& call, nb::handle q, const ArgumentName& name, Access access, Fold fold) {
  const Admitted codes = call.admit(kCodes.of(q), name, access, fold);
  INT4 operand{codes.view, call.admit(kScales.of(q), name, access, fold).view};
  if (const nb::object zeros = kZeros.of(q); !zeros.is_none()) {
    operand.zeros = call.admit(zeros, name, access, fold).view;
  }
  return {operand, codes};
}

struct Format {
  std::string_view name;  ///< An operand's `format`.
  DType dtype;
  /// Reads its Python class. Unpacked floats are plain tensors, and have none.
  decltype(&read_mxfp4) read = nullptr;
};

constexpr std::array kFormats{
    Format{"bf16", DType::bf16},
    Format{"f16", DType::f16},
    Format{"f32", DType::f32},
    Format{"mxfp4", DType::mxfp4, read_mxfp4},
    Format{"fp8", DType::fp8, read_fp8},
    Format{"nvfp4", DType::nvfp4, read_nvfp4},
    Format{"int4", DType::int4, read_int4},
};

struct BoundOperand {
  const Format* format;
  std::optional<Packed> packed{};  ///< Without its address and its device's index.
  std::size_t packed_bytes = 0;
};

const Format& format_named(std::string_view name) {
  const auto* const format = std::ranges::find(kFormats, name, &Format::name);
  if (format == kFormats.end()) ArgumentName{"nybl", "format"}.reject("a known one", name);
  return *format;
}

BoundOperand bind_quantized(std::string_view name) {
  const Format& format = format_named(name);
  if (format.read == nullptr) ArgumentName{"nybl", "format"}.reject("a quantised one", name);
  return {&format};
}

/// `Scaling` of nybl/_operands.py.
using ScalingFields = std::tuple<int, int, std::string_view, bool>;

Scaling scaling_of(const ScalingFields& fields) {
  const auto& [rows, cols, type, has_zeros] = fields;
  return {{rows, cols}, type == "u8" ? DType::u8 : format_named(type).dtype, has_zeros};
}

BoundOperand bind_packed(std::string_view name, const std::vector<std::int64_t>& shape,
                         const ScalingFields& scaling, std::string_view device) {
  const ArgumentName w{"pack", "w"};
  if (shape.size() > kMaxRank) w.reject("at most 3 dimensions", nb::cast(shape));
  if (device != "cpu" && device != "cuda") w.reject("a cpu or cuda device", device);
  const Format& format = format_named(name);
  Packed packed{.dtype = format.dtype,
                .device = {device == "cpu" ? DeviceType::cpu : gpu_type()},
                .rank = static_cast<int>(shape.size()),
                .scaling = scaling_of(scaling)};
  std::ranges::copy(shape, packed.shape.begin());
  return {&format, packed, packed_size(packed)};
}

Activation bind_activation(nb::handle ffn) {
  const auto name = [](const char* field) { return ArgumentName{"FeedForward", field}; };
  const auto real = [&](const char* field) { return number<float>(ffn.attr(field), name(field)); };
  Activation activation;
  activation.kind =
      choice<ActivationKind>(ffn.attr("activation"), name("activation"),
                             {"silu", "gelu", "gelu_tanh", "relu2", "situ", "swiglustep"});
  activation.alpha = real("alpha");
  activation.up_offset = real("up_offset");
  activation.gate_cap = real("gate_cap");
  activation.up_cap = real("up_cap");
  if (const nb::object limit = ffn.attr("limit"); !limit.is_none()) {
    activation.limit = real("limit");
    if (!(activation.limit > 0)) name("limit").reject("more than 0, or None for no clamp", limit);
  }
  return activation;
}

/// Python's Config has checked its fields.
Config bind_config(nb::handle config) {
  const auto count = [&](const char* field) {
    return nb::cast<std::optional<int>>(config.attr(field));
  };
  Config bound{count("tile_m"), count("tile_n"), count("tile_k"), count("split_k")};
  if (const nb::object cluster = config.attr("cluster"); !cluster.is_none()) {
    const auto [m, n] = nb::cast<std::pair<int, int>>(cluster);
    bound.cluster = Cluster{m, n};
  }
  if (const nb::object update = config.attr("tensormap_update"); !update.is_none()) {
    bound.tensormap_update =
        choice<TensormapUpdate>(update, {"Config", "tensormap_update"}, {"smem", "gmem"});
  }
  return bound;
}

template <class Bound>
Bound bound_of(nb::handle record, const ArgumentName& name, const char* expected) {
  nb::object bound = kBound.find(record);
  if (!bound.is_valid() && nb::hasattr(record, "_bind")) {
    bound = record.attr("_bind")();
    kBound.set(record, bound);
  }
  if (!bound.is_valid() || !nb::isinstance<Bound>(bound)) name.reject(expected, record.type());
  return *nb::inst_ptr<Bound>(bound);
}

/// The bytes may have been replaced or moved since they were packed.
Matrix read_packed(Call& call, nb::handle value, const BoundOperand& bound,
                   const ArgumentName& name, Access access) {
  const Admitted storage = call.admit(kStorage.of(value), name, access);
  const MutableTensor& bytes = storage.view;
  Packed packed = bound.packed.value();
  const std::int64_t runs = packed.rank == 3 ? packed.shape[0] : 1;
  const auto run = static_cast<std::int64_t>(bound.packed_bytes) / std::max<std::int64_t>(runs, 1);
  const bool is_dense =
      run == 0 || (bytes.strides[1] == 1 && (runs == 1 || bytes.strides[0] == run));
  if (bytes.dtype != DType::u8 || bytes.rank != 2 || bytes.shape[0] != runs ||
      bytes.shape[1] != run || !is_dense || bytes.device.type != packed.device.type) {
    const nb::handle tensor = storage.tensor;
    name.reject(nb::str("packed storage of contiguous uint8 [{}, {}] on {}")
                    .format(runs, run, packed.device.type == DeviceType::cpu ? "cpu" : "cuda")
                    .c_str(),
                nb::str("{} {} with strides {} on {}")
                    .format(tensor.attr("dtype"), nb::list(tensor.attr("shape")),
                            tensor.attr("stride")(), tensor.attr("device"))
                    .c_str());
  }
  packed.data = bytes.data;
  packed.device = bytes.device;
  return {packed, storage, bound.packed_bytes};
}

}  // namespace

void define_records(nb::module_& module) {
  nb::class_<BoundOperand>(module, "BoundOperand").def_ro("nbytes", &BoundOperand::packed_bytes);
  const nb::class_<Activation> activation(module, "BoundActivation");
  const nb::class_<Config> config(module, "BoundConfig");
  module.def("bind_quantized", bind_quantized);
  module.def("bind_packed", bind_packed);
  module.def("bind_activation", bind_activation);
  module.def("bind_config", bind_config);
}

Matrix read_matrix(Call& call, nb::handle value, const ArgumentName& name, Access access,
                   Fold fold) {
  if (is_tensor(value)) {
    const Admitted values = call.admit(value, name, access, fold);
    return {Tensor(values.view), values};
  }
  const auto bound = bound_of<BoundOperand>(value, name, "a tensor, quantised or packed weights");
  if (access == Access::read) call.admit_origin(value);
  return bound.packed ? read_packed(call, value, bound, name, access)
                      : bound.format->read(call, value, name, access, fold);
}

FeedForward read_feed_forward(Call& call) {
  const nb::handle value = call.next();
  const auto matrix = [&](const Attribute& field) {
    return read_matrix(call, field.of(value), call.name(field.name())).operand;
  };
  const auto bias = [&](const Attribute& field) {
    return call.optional_input(field.of(value), field.name());
  };
  const auto activation = bound_of<Activation>(value, call.name("ffn"), "a nybl.FeedForward");
  const auto& [gate, up, down] = kMatrices;
  return {gate.of(value).is_none() ? std::nullopt : std::optional(matrix(gate)),
          matrix(up),
          matrix(down),
          bias(kBiases[0]),
          bias(kBiases[1]),
          bias(kBiases[2]),
          activation};
}

Options read_options(Call& call) {
  Options options{choice<Precision>(call.next(), call.name("precision"), {"full", "fast"}),
                  number<bool>(call.next(), call.name("batch_invariant"))};
  if (const nb::handle config = call.next(); !config.is_none()) {
    options.config = bound_of<Config>(config, call.name("config"), "a nybl.Config or None");
  }
  return options;
}

nb::tuple fields_of(const Config& config) {
  nb::object cluster = nb::none();
  if (config.cluster) cluster = nb::make_tuple(config.cluster->m, config.cluster->n);
  nb::object update = nb::none();
  if (config.tensormap_update) {
    update = nb::str(*config.tensormap_update == TensormapUpdate::smem ? "smem" : "gmem");
  }
  return nb::make_tuple(config.tile_m, config.tile_n, config.tile_k, config.split_k, cluster,
                        update);
}

}  // namespace nybl::python
