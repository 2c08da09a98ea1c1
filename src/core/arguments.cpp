#include "core/arguments.h"

#include "core/registry.h"
#include "core/text.h"

namespace nybl::core {
namespace {

std::string spell(Name name) {
  std::string result = name.head;
  if (name.index >= 0) result += concat("[", name.index, "]");
  if (name.member != nullptr) result += concat(".", name.member);
  return result;
}

std::string spell(Types types) {
  std::vector<std::string> names;
  for (unsigned index = 0; index < Types::kCapacity; ++index) {
    const auto dtype = static_cast<DType>(index);
    if (types.contains(dtype)) names.push_back(text(dtype));
  }
  return join(names, " or ");
}

std::string spell(const Shape& shape) {
  std::vector<std::string> dims;
  for (const Dim& dim : std::span(shape.dims).first(shape.rank)) {
    dims.push_back(dim.size ? concat(dim.symbol, "=", *dim.size) : dim.symbol);
  }
  return concat("[", join(dims, ", "), "]");
}

}  // namespace

// NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): `room_` is raw storage.
Arguments::Arguments(const char* operation, Purpose purpose)
    : operation_(operation), purpose_(purpose) {
  regions_.reserve(kUsualRegions);
}

const Backend& Arguments::backend() const {
  const Backend* backend = find_backend(device_.type);
  if (backend == nullptr) {
    fail(first_.value_or("device"), "a device that this build has a back end for",
         concat(device_, " (", why_missing(device_.type), ")"));
  }
  return *backend;
}

void Arguments::fail(Name name, const std::string& expected, const std::string& got) const {
  throw Error(concat(operation_, ": ", spell(name), ": expected ", expected, ", got ", got));
}

void Arguments::expect_device(Name name, Device device) {
  if (!first_) {
    first_ = name;
    device_ = device;
    if (purpose_ == Purpose::reference && device != Device{}) {
      fail(name, "device cpu", text(device));
    }
  } else if (device != device_) {
    fail(name, concat("device ", device_, " like ", spell(*first_)), text(device));
  }
}

void Arguments::expect_type(Name name, DType dtype, Types types) const {
  if (!types.contains(dtype)) fail(name, concat("type ", spell(types)), text(dtype));
}

void Arguments::expect_shape(Name name, const Dims& dims, int rank, const Shape& shape) const {
  if (rank != shape.rank) {
    fail(name, concat("shape ", spell(shape)), concat(text(dims, rank), " of rank ", rank));
  }
  double elements = 1;
  for (int index = 0; index < rank; ++index) {
    const Dim& dim = shape.dims[index];
    if (dim.size && dims[index] != *dim.size) {
      fail(name, concat("shape ", spell(shape)), text(dims, rank));
    }
    if (dims[index] < 0 || dims[index] > dim.limit) {
      fail(name, concat(dim.symbol, " from 0 to ", dim.limit), concat("shape ", text(dims, rank)));
    }
    elements *= static_cast<double>(dims[index]);
  }
  if (elements > static_cast<double>(kMaxElements)) {
    fail(name, "at most 2^48 elements", concat("shape ", text(dims, rank)));
  }
}

void Arguments::record(Name name, const Tensor& tensor, std::size_t alignment, bool written) {
  if (purpose_ == Purpose::query || is_empty(tensor.shape, tensor.rank)) return;
  if (tensor.data == nullptr) fail(name, "a pointer to its data", "null");
  if ((reinterpret_cast<std::uintptr_t>(tensor.data) & (alignment - 1)) != 0) {
    fail(name, concat("an address aligned to ", alignment, " bytes"), text(tensor.data));
  }
  const auto layout = [&] {
    return concat("shape ", text(tensor.shape, tensor.rank), " with strides ",
                  text(tensor.strides, tensor.rank));
  };
  std::optional<Region> region = region_of(tensor);
  if (!region) fail(name, "strides that stay inside the address space", layout());
  if (written && overlaps_itself(tensor)) {
    fail(name, "an output that does not overlap itself", layout());
  }
  region->name = name;
  region->written = written;
  regions_.push_back(*region);
}

void Arguments::view(Name name, const Tensor& tensor, Types types, const Shape& shape,
                     bool written) {
  if (constexpr Types kQuantized = Types{}.with_quantized(); kQuantized.contains(tensor.dtype)) {
    fail(name, "a tensor of a plain type", text(tensor.dtype));
  }
  expect_type(name, tensor.dtype, types);
  expect_shape(name, tensor.shape, tensor.rank, shape);
  expect_device(name, tensor.device);
  record(name, tensor, byte_size(tensor.dtype), written);
}

Array Arguments::input(Name name, const Tensor& tensor, Types types, const Shape& shape) {
  view(name, tensor, types, shape, false);
  return array_of(tensor);
}

MutableArray Arguments::output(Name name, const MutableTensor& tensor, Types types,
                               const Shape& shape) {
  view(name, tensor, types, shape, true);
  return array_of(tensor);
}

MutableArray Arguments::float_output(Name name, const MutableTensor& tensor, const Shape& shape) {
  const Types types = purpose_ == Purpose::reference ? kFloats.with(DType::f64) : kFloats;
  return output(name, tensor, types, shape);
}

void Arguments::memory(Name name, const void* data, std::size_t needed, std::size_t alignment,
                       bool written) {
  record(name, {data, DType::u8, device_, {static_cast<std::int64_t>(needed)}}, alignment, written);
}

Buffer Arguments::buffer(Name name, Buffer given, std::size_t needed) {
  if (given.bytes < needed) fail(name, concat("at least ", needed, " bytes"), text(given.bytes));
  memory(name, given.data, needed, kBufferAlignment, true);
  return {given.data, needed};
}

void Arguments::allow_overwriting(std::string_view name) {
  std::erase_if(regions_, [&](const Region& region) { return region.name.head == name; });
}

void Arguments::expect_no_overlap() {
  if (const std::optional<Overlap> overlap = find_overlap(regions_)) {
    fail(overlap->written, "memory of its own",
         concat("bytes that may overlap ", spell(overlap->other)));
  }
}

Call Arguments::finish(const Context& context, std::size_t workspace_bytes) {
  const Backend& chosen = backend();
  try {
    chosen.check_device(device_);
  } catch (const Error& error) {
    fail(first_.value_or("device"), "a usable device", concat(device_, " (", error.what(), ")"));
  }
  const bool allocates = context.allocate && workspace_bytes > 0;
  const Buffer workspace =
      buffer("workspace", allocates ? context.allocate(workspace_bytes) : context.workspace,
             workspace_bytes);
  expect_no_overlap();
  return {device_, context.stream, workspace};
}

Call Arguments::dry_run(Stream stream, std::vector<Step>& steps) const {
  static std::byte anywhere;  // The parts of a workspace must not be null, which means "absent".
  return {device_, stream, {&anywhere, 0}, &steps};
}

}  // namespace nybl::core
