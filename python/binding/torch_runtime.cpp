#include "torch_runtime.h"

#include <array>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "nybl/error.h"

namespace nybl::python {
namespace {

// Plain handles that are never released: destructors would run after the interpreter has gone.
struct Torch {
  nb::handle tensor_type, empty, uint8, get_num_threads;
  std::array<std::pair<nb::handle, DType>, 7> dtypes;
  DeviceType gpu_type = DeviceType::cuda;
  // The functions under torch.cuda's, which cost a tenth as much. None in a CPU-only torch.
  nb::handle raw_stream, raw_alloc, raw_delete, exchange_device, restore_device;
  // Interned attribute names.
  nb::handle data_ptr, dtype, shape, stride, new_empty, is_contiguous, is_cuda, is_cpu, get_device;
};

Torch torch;

nb::object checked(PyObject* result) {
  if (result == nullptr) {
    throw nb::python_error();
  }
  return nb::steal(result);
}

nb::object call_method(nb::handle self, nb::handle method) {
  return checked(PyObject_CallMethodNoArgs(self.ptr(), method.ptr()));
}

bool flag(nb::handle self, nb::handle name) { return nb::getattr(self, name).ptr() == Py_True; }

DType dtype_of(nb::handle tensor, const ArgumentName& name) {
  const nb::object dtype = nb::getattr(tensor, torch.dtype);
  for (const auto& [known, type] : torch.dtypes) {
    if (dtype.is(known)) {
      return type;
    }
  }
  name.reject("a type that nybl has (bfloat16, float16, float32, uint8, int32, int64)", dtype);
}

Device device_of(nb::handle tensor, const ArgumentName& name) {
  if (flag(tensor, torch.is_cuda)) {
    return {torch.gpu_type, nb::cast<int>(call_method(tensor, torch.get_device))};
  }
  if (!flag(tensor, torch.is_cpu)) {
    name.reject("a cpu or cuda device", nb::getattr(tensor, "device"));
  }
  return {};
}

void* address_of(nb::handle tensor, const ArgumentName& name) {
  try {
    return PyLong_AsVoidPtr(call_method(tensor, torch.data_ptr).ptr());
  } catch (const nb::python_error&) {
    name.reject("a strided tensor with its own memory", nb::getattr(tensor, "layout"));
  }
}

}  // namespace

void import_torch() {
  const nb::module_ module = nb::module_::import_("torch");
  const nb::object internals = module.attr("_C");
  const auto member = [&](const char* name) { return nb::getattr(module, name).release(); };
  const auto internal = [&](const char* name) {
    return nb::getattr(internals, name, nb::none()).release();
  };
  const auto interned = [](const char* name) {
    return checked(PyUnicode_InternFromString(name)).release();
  };
  torch = {
      .tensor_type = member("Tensor"),
      .empty = member("empty"),
      .uint8 = member("uint8"),
      .get_num_threads = member("get_num_threads"),
      .dtypes = {{{member("bfloat16"), DType::bf16},
                  {member("uint8"), DType::u8},
                  {member("float16"), DType::f16},
                  {member("float32"), DType::f32},
                  {member("int32"), DType::i32},
                  {member("int64"), DType::i64},
                  {member("float64"), DType::f64}}},
      // ROCm builds of torch call their devices "cuda" too.
      .gpu_type = nb::getattr(module.attr("version"), "hip", nb::none()).is_none()
                      ? DeviceType::cuda
                      : DeviceType::rocm,
      .raw_stream = internal("_cuda_getCurrentRawStream"),
      .raw_alloc = internal("_cuda_cudaCachingAllocator_raw_alloc"),
      .raw_delete = internal("_cuda_cudaCachingAllocator_raw_delete"),
      .exchange_device = internal("_cuda_exchangeDevice"),
      .restore_device = internal("_cuda_maybeExchangeDevice"),
      .data_ptr = interned("data_ptr"),
      .dtype = interned("dtype"),
      .shape = interned("shape"),
      .stride = interned("stride"),
      .new_empty = interned("new_empty"),
      .is_contiguous = interned("is_contiguous"),
      .is_cuda = interned("is_cuda"),
      .is_cpu = interned("is_cpu"),
      .get_device = interned("get_device"),
  };
}

void ArgumentName::reject(std::string_view expected, nb::handle got) const {
  throw Error(std::string(operation) + ": " + std::string(argument) + ": expected " +
              std::string(expected) + ", got " + nb::repr(got).c_str());
}

MutableTensor memory_of(nb::handle tensor, const ArgumentName& name) {
  if (PyObject_TypeCheck(tensor.ptr(), reinterpret_cast<PyTypeObject*>(torch.tensor_type.ptr())) ==
      0) {
    name.reject("a tensor", tensor.type());
  }
  MutableTensor view;
  view.device = device_of(tensor, name);
  view.data = address_of(tensor, name);
  return view;
}

namespace {

MutableTensor view_of(nb::handle tensor, const ArgumentName& name, bool folds) {
  MutableTensor view = memory_of(tensor, name);
  view.dtype = dtype_of(tensor, name);
  const auto shape = nb::borrow<nb::tuple>(nb::getattr(tensor, torch.shape));
  if (folds && shape.size() > 2 && call_method(tensor, torch.is_contiguous).ptr() == Py_True) {
    std::int64_t rows = 1;
    for (std::size_t dim = 0; dim + 1 < shape.size(); ++dim) {
      rows *= nb::cast<std::int64_t>(shape[dim]);
    }
    const auto cols = nb::cast<std::int64_t>(shape[shape.size() - 1]);
    view.rank = 2;
    view.shape = {rows, cols};
    view.strides = {cols, 1};
    return view;
  }
  const auto strides = nb::borrow<nb::tuple>(call_method(tensor, torch.stride));
  if (shape.size() > kMaxRank) {
    name.reject("at most 3 dimensions", shape);
  }
  view.rank = static_cast<int>(shape.size());
  for (int dim = 0; dim < view.rank; ++dim) {
    view.shape[dim] = nb::cast<std::int64_t>(shape[dim]);
    view.strides[dim] = nb::cast<std::int64_t>(strides[dim]);
  }
  return view;
}

}  // namespace

MutableTensor view_of(nb::handle tensor, const ArgumentName& name) {
  return view_of(tensor, name, false);
}

MutableTensor rows_of(nb::handle tensor, const ArgumentName& name) {
  return view_of(tensor, name, true);
}

nb::object new_rows_like(nb::handle x, MutableTensor& rows, std::int64_t cols) {
  // torch parses sizes faster one by one than as a tuple.
  const auto shape = nb::borrow<nb::tuple>(nb::getattr(x, torch.shape));
  const nb::int_ last(cols);
  std::vector<PyObject*> arguments(shape.size() + 1, last.ptr());
  arguments[0] = x.ptr();
  for (std::size_t dim = 0; dim + 1 < shape.size(); ++dim) {
    arguments[dim + 1] = shape[dim].ptr();
  }
  nb::object result = checked(PyObject_VectorcallMethod(torch.new_empty.ptr(), arguments.data(),
                                                        arguments.size(), nullptr));
  rows.data = PyLong_AsVoidPtr(call_method(result, torch.data_ptr).ptr());
  rows.shape[1] = cols;
  rows.strides = {cols, 1};
  return result;
}

Stream enter_device(Device device) {
  if (device.type == DeviceType::cpu) {
    torch.get_num_threads();  // Only now does torch pass `set_num_threads` on to a new thread.
    return nullptr;
  }
  return PyLong_AsVoidPtr(torch.raw_stream(device.index).ptr());
}

Workspace::Workspace(Device device, std::size_t bytes)
    : context_{enter_device(device), {nullptr, bytes}} {
  if (bytes == 0) {
    return;
  }
  if (device.type == DeviceType::cpu) {
    host_tensor_ = torch.empty(bytes, nb::arg("dtype") = torch.uint8, nb::arg("device") = "cpu");
    context_.workspace.data = PyLong_AsVoidPtr(call_method(host_tensor_, torch.data_ptr).ptr());
    return;
  }
  // The raw allocator serves the current device.
  const nb::object previous = torch.exchange_device(device.index);
  const auto restore_device = [&] {
    if (nb::cast<int>(previous) != device.index) {
      torch.restore_device(previous);
    }
  };
  try {
    device_address_ = torch.raw_alloc(bytes, reinterpret_cast<std::uintptr_t>(context_.stream));
  } catch (const nb::python_error&) {
    restore_device();
    throw;
  }
  context_.workspace.data = PyLong_AsVoidPtr(device_address_.ptr());
  restore_device();
}

Workspace::~Workspace() {
  if (device_address_.is_valid() &&
      !nb::steal(PyObject_CallOneArg(torch.raw_delete.ptr(), device_address_.ptr())).is_valid()) {
    PyErr_WriteUnraisable(torch.raw_delete.ptr());
  }
}

}  // namespace nybl::python
