// The checks of each kind of operand.
#include <variant>

#include "core/arguments.h"
#include "core/text.h"
#include "formats/nvfp4.h"

namespace nybl::core {
namespace {

constexpr Types kAnyQuantized = Types{}.with_quantized();

Matrix matrix_of(Format format, const Dims& dims, int rank) {
  return {.format = format,
          .groups = rank == 3 ? dims[0] : 1,
          .rows = dims[rank - 2],
          .cols = dims[rank - 1],
          .values = {.dtype = row_of(format).stored_as}};
}

/// For a matrix that was checked as an output.
Destination destination_of(const Matrix& q) {
  const auto writable = [](const Array& a) -> MutableArray {
    return {const_cast<void*>(a.data), a.dtype, a.group_stride, a.row_stride, a.col_stride};
  };
  return {writable(q.values), writable(q.scales), q.format,
          q.scaling,          writable(q.zeros),  writable(q.global_scales)};
}

FP8 read_only(const MutableFP8& q) { return q; }
NVFP4 read_only(const MutableNVFP4& q) { return q; }
INT4 read_only(const MutableINT4& q) { return q; }

constexpr Scaling kNvfp4Scaling{{1, nvfp4::kBlockElements}};
constexpr Types kFp8Scales{DType::f32, DType::u8};
constexpr Types kInt4Scales{DType::bf16, DType::f16};

}  // namespace

Matrix Arguments::matrix(Name name, const Tensor& tensor, Types types, const Shape& shape) {
  const Array values = input(name, tensor, types, shape);
  Matrix result = matrix_of(format_of(tensor.dtype), tensor.shape, tensor.rank);
  result.values = values;
  return result;
}

void Arguments::expect_shuffled(Name name, const Tensor& tensor, std::int64_t rows,
                                std::int64_t cols, std::int64_t row_multiple,
                                std::int64_t col_multiple) const {
  const Matrix got = matrix_of(Format::mxfp4, tensor.shape, tensor.rank);
  if (got.rows < rows || got.cols < cols || got.rows % row_multiple != 0 ||
      got.cols % col_multiple != 0) {
    fail(name,
         concat("preshuffled data of at least [", rows, ", ", cols, "] bytes in multiples of [",
                row_multiple, ", ", col_multiple, "]"),
         concat("shape ", text(tensor.shape, tensor.rank)));
  }
  if (purpose_ == Purpose::query || is_empty(tensor.shape, tensor.rank)) return;
  const Array array = array_of(tensor);
  if (array.col_stride != 1 || array.row_stride != got.cols) {
    fail(name, "preshuffled data that is row-major and dense",
         concat("strides ", text(tensor.strides, tensor.rank)));
  }
}

Matrix Arguments::nibbles(Name name, Format format, const Tensor& codes, const Shape& shape,
                          bool written) {
  const int col = shape.rank - 1;
  Shape bytes = shape;
  for (Dim& dim : bytes.dims) dim.size.reset();
  bytes.dims[col] = {"K/2", std::nullopt, kMaxDimension / 2};
  view({name.head, "codes"}, codes, {DType::u8}, bytes, written);
  Dims elements = codes.shape;
  elements[col] *= 2;
  expect_shape(name, elements, shape.rank, shape);
  Matrix result = matrix_of(format, elements, shape.rank);
  result.values = array_of(codes);
  return result;
}

Matrix Arguments::quantized(Name name, const MXFP4& q, Types types, const Shape& shape,
                            bool written) {
  expect_type(name, DType::mxfp4, types);
  Matrix result = nibbles(name, Format::mxfp4, q.codes, shape, written);
  const Name codes{name.head, "codes"};
  const Name scales{name.head, "scales"};
  const int row = shape.rank - 2;
  const int col = shape.rank - 1;
  const std::int64_t blocks = ceil_div(result.cols, kBlockElements);
  Shape bytes = shape;
  bytes.dims[0].size = q.codes.shape[0];
  bytes.dims[row].size = q.preshuffled ? std::nullopt : std::optional(result.rows);
  bytes.dims[col] = {"ceil(K/32)", q.preshuffled ? std::nullopt : std::optional(blocks)};
  view(scales, q.scales, {DType::u8}, bytes, written);

  result.scales = array_of(q.scales);
  if (q.preshuffled) {
    expect_shuffled(codes, q.codes, result.rows, result.cols / 2, 16, 32);
    expect_shuffled(scales, q.scales, result.rows, blocks, 32, 8);
    result.storage = Storage::preshuffled;
    result.values.row_stride = q.codes.shape[col];
    result.scales.row_stride = q.scales.shape[col];
  }
  return result;
}

void Arguments::expect_valid(Name name, const Matrix& q) const {
  const auto [rows, cols] = q.scaling.block;
  const bool has_whole_runs = cols > 0 && (cols % 32 == 0 || cols >= q.cols);
  const auto expect = [&](bool is_valid, const char* expected) {
    if (!is_valid) fail(name, expected, concat(q.scaling, " at K=", q.cols));
  };
  switch (q.format) {
    case Format::fp8:
      return expect(rows > 0 && has_whole_runs && kFp8Scales.contains(q.scaling.dtype) &&
                        !q.scaling.has_zeros,
                    "f32 or u8 scales for blocks as wide as a row or a multiple of 32");
    case Format::nvfp4:
      return expect(q.scaling == kNvfp4Scaling, "u8 scales for blocks of 1 x 16");
    case Format::int4:
      return expect(rows == 1 && has_whole_runs && q.cols % cols == 0 &&
                        kInt4Scales.contains(q.scaling.dtype),
                    "bf16 or f16 scales for equal groups, each a row or a multiple of 32");
    case Format::bf16:
    case Format::f16:
    case Format::f32:
    case Format::mxfp4:
      return expect(q.scaling == Scaling{}, "no scaling");
  }
}

Array Arguments::per_block(Name name, const Tensor& tensor, Types types, const Matrix& q, int rank,
                           bool written) {
  const auto [rows, cols] = q.scaling.block;
  view(name, tensor, types,
       {rank == 3 ? std::optional(Dim{"E", q.groups}) : std::nullopt,
        {{"blocks down", ceil_div(q.rows, rows)}, {"blocks across", ceil_div(q.cols, cols)}}},
       written);
  return array_of(tensor);
}

Matrix Arguments::quantized(Name name, const FP8& q, Types types, const Shape& shape,
                            bool written) {
  expect_type(name, DType::fp8, types);
  view({name.head, "values"}, q.values, {DType::u8}, shape, written);
  Matrix result = matrix_of(Format::fp8, q.values.shape, shape.rank);
  result.values = array_of(q.values);
  result.scaling = {q.block, q.scales.dtype};
  expect_valid(name, result);
  result.scales =
      per_block({name.head, "scales"}, q.scales, kFp8Scales, result, shape.rank, written);
  return result;
}

Matrix Arguments::quantized(Name name, const NVFP4& q, Types types, const Shape& shape,
                            bool written) {
  expect_type(name, DType::nvfp4, types);
  Matrix result = nibbles(name, Format::nvfp4, q.codes, shape, written);
  result.scaling = kNvfp4Scaling;
  result.scales =
      per_block({name.head, "scales"}, q.scales, {DType::u8}, result, shape.rank, written);
  view({name.head, "global_scale"}, q.global_scale, {DType::f32},
       shape.rank == 3 ? Shape{Dim{"E", result.groups}} : Shape(std::nullopt, {}), written);
  result.global_scales = array_of(q.global_scale);
  return result;
}

Matrix Arguments::quantized(Name name, const INT4& q, Types types, const Shape& shape,
                            bool written) {
  expect_type(name, DType::int4, types);
  Matrix result = nibbles(name, Format::int4, q.codes, shape, written);
  const std::int64_t groups = q.scales.rank == shape.rank ? q.scales.shape[shape.rank - 1] : 1;
  const std::int64_t group = result.cols > 0 && groups > 0 ? result.cols / groups : 32;
  result.scaling = {{1, static_cast<int>(group)}, q.scales.dtype, q.zeros.has_value()};
  expect_valid(name, result);
  result.scales =
      per_block({name.head, "scales"}, q.scales, kInt4Scales, result, shape.rank, written);
  if (q.zeros) {
    result.zeros =
        per_block({name.head, "zeros"}, *q.zeros, {DType::u8}, result, shape.rank, written);
  }
  return result;
}

Destination Arguments::quantized_output(Name name, const MutableMXFP4& q, const Shape& shape) {
  return destination_of(quantized(name, q, kAnyQuantized, shape, true));
}

Destination Arguments::quantized_output(Name name, const MutableScaled& q, const Shape& shape) {
  return destination_of(std::visit(
      [&](const auto& held) {
        return quantized(name, read_only(held), kAnyQuantized, shape, true);
      },
      q));
}

Matrix Arguments::matrix(Name name, const Packed& packed, Types types, const Shape& shape) {
  if (purpose_ == Purpose::reference) fail(name, "an unpacked operand", "a packed one");
  expect_type(name, packed.dtype, types);
  expect_shape(name, packed.shape, packed.rank, shape);
  expect_device(name, packed.device);
  Matrix result = matrix_of(format_of(packed.dtype), packed.shape, packed.rank);
  if (result.cols * row_of(result.format).element_bits % 8 != 0) {
    fail(name, "an even K", text(result.cols));
  }
  result.scaling = packed.scaling;
  expect_valid(name, result);
  // Empty weights pack to no bytes, so a back end must not look for its layout there.
  if (is_empty(packed.shape, packed.rank)) return result;
  memory(name, packed.data, backend().packed_size(result), kBufferAlignment, false);
  result.storage = Storage::packed;
  result.values.data = packed.data;
  return result;
}

Matrix Arguments::matrix(Name name, const Operand& operand, Types types, const Shape& shape) {
  return std::visit(
      [&](const auto& held) {
        if constexpr (requires { held.scales; }) {
          return quantized(name, held, types, shape, false);
        } else {
          return matrix(name, held, types, shape);
        }
      },
      operand);
}

}  // namespace nybl::core
