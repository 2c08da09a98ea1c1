#include "dlpack.h"

#include <nanobind/ndarray.h>

#include <utility>

namespace nybl::python {
namespace {

namespace nb = nanobind;

std::optional<DType> dtype_of(nb::dlpack::dtype type) {
  constexpr nb::dlpack::dtype kBf16{static_cast<std::uint8_t>(nb::dlpack::dtype_code::Bfloat), 16,
                                    1};
  constexpr nb::dlpack::dtype kF16{static_cast<std::uint8_t>(nb::dlpack::dtype_code::Float), 16, 1};
  for (const auto& [known, dtype] : {std::pair{kBf16, DType::bf16},
                                     {nb::dtype<std::uint8_t>(), DType::u8},
                                     {kF16, DType::f16},
                                     {nb::dtype<float>(), DType::f32},
                                     {nb::dtype<std::int32_t>(), DType::i32},
                                     {nb::dtype<std::int64_t>(), DType::i64},
                                     {nb::dtype<double>(), DType::f64}}) {
    if (type == known) return dtype;
  }
  return std::nullopt;
}

std::optional<Device> device_of(nb::dlpack::device device) {
  switch (device.device_type) {
    case nb::device::cpu::value:
      return Device{};
    case nb::device::cuda::value:
      return Device{DeviceType::cuda, device.device_id};
    case nb::device::rocm::value:
      return Device{DeviceType::rocm, device.device_id};
    default:
      return std::nullopt;
  }
}

}  // namespace

/// The start of `DLPackExchangeAPI`, as major version 1 lays it out.
struct Dlpack::Table {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  const void* older_table;
  const void* owning_conversions[3];
  int (*describe)(void* tensor, nb::dlpack::dltensor* description);
};

Dlpack::Dlpack(nb::handle tensor_type) {
  constexpr const char* kName = "dlpack_exchange_api";
  const nb::object capsule = nb::getattr(tensor_type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), kName) == 0) return;
  const auto* table = static_cast<const Table*>(PyCapsule_GetPointer(capsule.ptr(), kName));
  if (table->major_version == 1 && table->describe != nullptr) table_ = table;
}

std::optional<Description> Dlpack::describe(nb::handle tensor) const {
  if (table_ == nullptr) return std::nullopt;
  nb::dlpack::dltensor found;
  if (table_->describe(tensor.ptr(), &found) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  const std::optional<DType> dtype = dtype_of(found.dtype);
  const std::optional<Device> device = device_of(found.device);
  if (!dtype || !device || found.strides == nullptr) return std::nullopt;
  return Description{static_cast<std::byte*>(found.data) + found.byte_offset,
                     *dtype,
                     *device,
                     {found.shape, found.shape + found.ndim},
                     {found.strides, found.strides + found.ndim}};
}

}  // namespace nybl::python
