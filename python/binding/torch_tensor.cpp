#include "torch_tensor.h"

#include <algorithm>
#include <array>
#include <string>

#include "torch_symbols.h"

namespace nybl::python {
namespace {

/// An `at::Tensor`, whose one member points to its `c10::TensorImpl`.
using Handle = void* const*;

/// Returns 0, unless torch threw.
template <class Value>
using Getter = std::int32_t (*)(Handle tensor, Value* value);

struct Type {
  std::int32_t code;
  DType dtype;
  std::int64_t bytes;
};

struct Interface {
  Getter<std::int32_t> layout;  ///< Null in torch 2.6.
  Getter<std::int32_t> dtype, device_type, device_index;
  Getter<std::int64_t> rank, storage_offset, storage_bytes;
  Getter<std::int64_t*> shape, strides;
  Getter<void*> data;
  std::int32_t strided, cpu, cuda;
  nb::handle strided_object;
  std::array<Type, 7> types;
  DeviceType gpu_type;
  std::ptrdiff_t handle_offset;  ///< In the Python object, in pointers.
  // Outside the stable interface, so they may be null. Through Python each takes 100 ns.
  bool (*is_negated)(Handle tensor);
  bool (*requires_grad)(const void* implementation);
};

Interface torch;

Handle handle_of(nb::handle tensor) {
  return reinterpret_cast<Handle>(tensor.ptr()) + torch.handle_offset;
}

/// It differs between versions of torch, so it is found in a sample.
std::ptrdiff_t find_handle_offset(nb::handle torch_module) {
  const nb::object sample = torch_module.attr("Tensor")();
  const std::span words(reinterpret_cast<Handle>(sample.ptr()),
                        Py_TYPE(sample.ptr())->tp_basicsize / sizeof(void*));
  const auto found =
      std::ranges::find(words, PyLong_AsVoidPtr(nb::getattr(sample, "_cdata").ptr()));
  if (found == words.end()) throw nb::import_error("this torch's tensors have an unknown layout");
  return found - words.begin();
}

/// The bytes from the start of the storage to the end of the last element, or 0 if there is none.
std::int64_t extent(const Description& tensor, std::int64_t offset, std::int64_t element_bytes) {
  std::int64_t last = offset;
  for (std::size_t dim = 0; dim < tensor.shape.size(); ++dim) {
    if (tensor.shape[dim] == 0) return 0;
    last += (tensor.shape[dim] - 1) * tensor.strides[dim];
  }
  return (last + 1) * element_bytes;
}

}  // namespace

void import_tensor_interface(nb::handle torch_module) {
  const TorchSymbols symbols(torch_module);
  const auto code = [&](const char* name) {
    return static_cast<std::int32_t (*)()>(symbols.stable(name))();
  };
  torch = {
      .layout = symbols.optional("aoti_torch_get_layout"),
      .dtype = symbols.stable("get_dtype"),
      .device_type = symbols.stable("get_device_type"),
      .device_index = symbols.stable("get_device_index"),
      .rank = symbols.stable("get_dim"),
      .storage_offset = symbols.stable("get_storage_offset"),
      .storage_bytes = symbols.stable("get_storage_size"),
      .shape = symbols.stable("get_sizes"),
      .strides = symbols.stable("get_strides"),
      .data = symbols.stable("get_data_ptr"),
      .strided = code("layout_strided"),
      .cpu = code("device_type_cpu"),
      .cuda = code("device_type_cuda"),
      .strided_object = nb::getattr(torch_module, "strided").release(),
      .types = {{{code("dtype_bfloat16"), DType::bf16, 2},
                 {code("dtype_uint8"), DType::u8, 1},
                 {code("dtype_float16"), DType::f16, 2},
                 {code("dtype_float32"), DType::f32, 4},
                 {code("dtype_int32"), DType::i32, 4},
                 {code("dtype_int64"), DType::i64, 8},
                 {code("dtype_float64"), DType::f64, 8}}},
      .gpu_type =
          torch_module.attr("version").attr("hip").is_none() ? DeviceType::cuda : DeviceType::rocm,
      .handle_offset = find_handle_offset(torch_module),
      .is_negated = symbols.optional("_ZN2at6native6is_negERKNS_6TensorE"),
      .requires_grad = symbols.optional("_ZNK3c1010TensorImpl13requires_gradEv"),
  };
}

DeviceType gpu_type() { return torch.gpu_type; }

bool is_negated(nb::handle tensor) {
  return torch.is_negated != nullptr ? torch.is_negated(handle_of(tensor))
                                     : tensor.attr("is_neg")().is(Py_True);
}

bool requires_grad(nb::handle tensor) {
  return torch.requires_grad != nullptr ? torch.requires_grad(*handle_of(tensor))
                                        : nb::getattr(tensor, "requires_grad").is(Py_True);
}

Description describe(nb::handle tensor, const ArgumentName& name) {
  const auto get = [&]<class Value>(Getter<Value> getter) {
    Value value{};
    if (getter(handle_of(tensor), &value) != 0) {
      name.reject("a tensor with sizes and memory of its own", "one without");
    }
    return value;
  };

  const bool is_strided = torch.layout != nullptr
                              ? get(torch.layout) == torch.strided
                              : nb::getattr(tensor, "layout").is(torch.strided_object);
  if (!is_strided) name.reject("a strided tensor", tensor.attr("layout"));
  Description found;
  if (const std::int32_t type = get(torch.device_type); type == torch.cuda) {
    found.device = {torch.gpu_type, get(torch.device_index)};
  } else if (type != torch.cpu) {
    name.reject("a cpu or cuda device", tensor.attr("device"));
  }
  const auto* const type = std::ranges::find(torch.types, get(torch.dtype), &Type::code);
  if (type == torch.types.end()) {
    name.reject("a type that nybl has (bfloat16, float16, float32, uint8, int32, int64)",
                tensor.attr("dtype"));
  }
  found.dtype = type->dtype;
  const auto rank = static_cast<std::size_t>(get(torch.rank));
  found.shape = {get(torch.shape), rank};
  found.strides = {get(torch.strides), rank};

  const std::int64_t offset = get(torch.storage_offset);
  const std::int64_t needed = extent(found, offset, type->bytes);
  if (needed == 0) return found;
  found.data = get(torch.data);
  // A storage may state a size and yet have no address, to which torch adds the offset.
  const bool is_null = reinterpret_cast<std::intptr_t>(found.data) == offset * type->bytes;
  const std::int64_t held = is_null ? 0 : get(torch.storage_bytes);
  if (needed > held) {
    name.reject("a tensor whose storage holds its " + std::to_string(needed) + " bytes",
                "one of " + std::to_string(held) + ", which was freed, shrunk or never allocated");
  }
  return found;
}

}  // namespace nybl::python
