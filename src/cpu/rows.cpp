#include "cpu/rows.h"

#include <cstring>

#include "cpu/select.h"
#include "formats/int4.h"

namespace nybl::cpu {
namespace {

/// Each size is spelled out, so that the copy is one move and not a call.
void copy_element(std::byte* target, const std::byte* source, int bytes) {
  if (bytes == 1) {
    *target = *source;
  } else if (bytes == 2) {
    std::memcpy(target, source, 2);
  } else {
    std::memcpy(target, source, 4);
  }
}

std::byte* address(const core::MutableArray& array, const Run& run) {
  return static_cast<std::byte*>(array.data) +
         array.offset(run.group, run.row, run.col) * core::byte_size(array.dtype);
}

void read_floats(const Plane& plane, DType dtype, const Run& run, float* out) {
  for_each_piece(run, [&](const Run& piece) {
    Piece<float> gathered;
    const std::byte* source = plane.data + plane.offset(piece.row, piece.col);
    if (!plane.has_dense_rows()) {
      read_raw(plane, piece, gathered.data());
      source = reinterpret_cast<const std::byte*>(gathered.data());
    }
    kernels().to_floats(dtype, source, static_cast<int>(piece.count), out + (piece.col - run.col));
  });
}

CodePiece read_codes(const core::Matrix& matrix, const Run& piece) {
  CodePiece result{};
  read_raw(values_of(matrix, piece.group), codes_of(piece), result.codes.data());
  read_raw(scales_of(matrix, piece.group), scales_of(piece), result.scales.data());
  return result;
}

}  // namespace

float read_scale(const core::Matrix& q, const Plane& scales, std::int64_t row, std::int64_t col) {
  const std::byte* source = scales.data + scales.offset(row, col);
  if (q.scaling.dtype == DType::u8) {
    const auto byte = static_cast<std::uint32_t>(*source);
    return q.format == Format::nvfp4 ? core::E4M3::widen(byte) : core::widen_e8m0(byte);
  }
  if (q.scaling.dtype == DType::f32) {
    float scale = 0;
    std::memcpy(&scale, source, sizeof scale);
    return scale;
  }
  std::uint16_t half = 0;
  std::memcpy(&half, source, sizeof half);
  return q.scaling.dtype == DType::bf16 ? core::Bf16::widen(half) : core::F16::widen(half);
}

PieceScales::PieceScales(const core::Matrix& q, const Run& piece)
    : format_(q.format), dtype_(q.scaling.dtype), global_scale_(global_scale_of(q, piece.group)) {
  const Plane scales = scales_of(q, piece.group);
  const Plane zeros = q.scaling.has_zeros ? zeros_of(q, piece.group) : Plane{};
  const Block block = q.scaling.block;
  const std::int64_t row = piece.row / block.rows;
  std::int64_t done = 0;
  for (std::int64_t col = piece.col / block.cols; done < piece.count; ++col) {
    const float scale = read_scale(q, scales, row, col);
    const int zero = q.scaling.has_zeros ? static_cast<int>(zeros.data[zeros.offset(row, col)]) &
                                               core::int4::kZeroMask
                                         : core::int4::kSymmetricZero;
    for (; done < std::min(piece.count, (col + 1) * block.cols - piece.col);
         done += kHalfElements) {
      scales_[done / kHalfElements] = scale;
      zeros_[done / kHalfElements] = zero;
    }
  }
}

void read_raw(const Plane& plane, const Run& run, void* out) {
  if (plane.has_dense_rows()) {
    std::memcpy(out, plane.data + plane.offset(run.row, run.col), run.count * plane.element_bytes);
    return;
  }
  for (std::int64_t i = 0; i < run.count; ++i) {
    copy_element(static_cast<std::byte*>(out) + i * plane.element_bytes,
                 plane.data + plane.offset(run.row, run.col + i), plane.element_bytes);
  }
}

void write_raw(const void* source, const core::MutableArray& array, const Run& run) {
  const int bytes = core::byte_size(array.dtype);
  std::byte* target = address(array, run);
  if (array.col_stride == 1) {
    std::memcpy(target, source, run.count * bytes);
    return;
  }
  for (std::int64_t i = 0; i < run.count; ++i) {
    copy_element(target + i * array.col_stride * bytes,
                 static_cast<const std::byte*>(source) + i * bytes, bytes);
  }
}

void read_floats(const core::Array& array, const Run& run, float* out) {
  read_floats(plane_of(array, run.group), array.dtype, run, out);
}

void write_floats(const float* values, const core::MutableArray& array, const Run& run) {
  for_each_piece(run, [&](const Run& piece) {
    Piece<float> converted;
    const bool dense = array.col_stride == 1;
    kernels().from_floats(
        values + (piece.col - run.col), static_cast<int>(piece.count), array.dtype,
        dense ? address(array, piece) : reinterpret_cast<std::byte*>(converted.data()));
    if (!dense) write_raw(converted.data(), array, piece);
  });
}

void prefetch(const Plane& plane, const Run& run) {
  if (!plane.has_dense_rows() || run.row >= plane.rows) return;
  const std::byte* start = plane.data + plane.offset(run.row, run.col);
  for (std::int64_t byte = 0; byte < run.count * plane.element_bytes; byte += kLineBytes) {
    __builtin_prefetch(start + byte);
  }
}

void fold_row(const core::Matrix& matrix, std::int64_t row, const Bf16Rows& terms,
              const FoldedPlanes& out) {
  static_assert(kFoldBlocks == kPieceBlocks);
  for_each_piece({0, row, 0, matrix.cols}, [&](const Run& piece) {
    const CodePiece q = read_codes(matrix, piece);
    const std::int64_t block = piece.col / kBlockElements;
    const FoldedPlanes run = out.at(row, block);
    *run.units = bf16_kernels().fold(q.codes.data(), q.scales.data(),
                                     static_cast<int>(block_count(piece.count)),
                                     terms.at(row, block), run.lines, run.stride);
  });
}

void read_blocks(const core::Matrix& matrix, const Run& run, float* out) {
  switch (matrix.format) {
    case Format::bf16:
    case Format::f16:
    case Format::f32:
      read_floats(values_of(matrix, run.group), matrix.values.dtype, run, out);
      break;
    case Format::mxfp4:
      for_each_piece(run, [&](const Run& piece) {
        const CodePiece q = read_codes(matrix, piece);
        kernels().dequantize(q.codes.data(), q.scales.data(),
                             static_cast<int>(block_count(piece.count)),
                             out + (piece.col - run.col));
      });
      break;
    case Format::fp8:
    case Format::nvfp4:
    case Format::int4:
      for_each_piece(run, [&](const Run& piece) {
        Piece<std::uint8_t> codes{};
        read_raw(values_of(matrix, piece.group), codes_of(matrix.format, piece), codes.data());
        kernels().decode(codes.data(), static_cast<int>(block_count(piece.count)),
                         PieceScales(matrix, piece).view(), out + (piece.col - run.col));
      });
      break;
  }
  std::fill(out + run.count, out + block_count(run.count) * kBlockElements, 0.F);
}

void read_blocks(const core::Matrix& matrix, const Run& run, IntegerBlock* out) {
  for_each_piece(run, [&](const Run& piece) {
    const int blocks = static_cast<int>(block_count(piece.count));
    IntegerBlock* target = out + (piece.col - run.col) / kBlockElements;
    if (matrix.format == Format::mxfp4) {
      const CodePiece q = read_codes(matrix, piece);
      kernels().decode_to_integers(q.codes.data(), q.scales.data(), blocks, target);
    } else {
      Piece<float> values;
      read_blocks(matrix, piece, values.data());
      kernels().round_to_integers(values.data(), blocks, target);
    }
  });
}

void read_blocks(const core::Matrix& matrix, const Run& run, Format weights, const Bf16Rows& out,
                 std::int64_t row) {
  for_each_piece(run, [&](const Run& piece) {
    Piece<float> values;
    read_blocks(matrix, piece, values.data());
    bf16_kernels().split(values.data(), static_cast<int>(block_count(piece.count)), weights,
                         out.terms, out.at(row, (piece.col - run.col) / kBlockElements),
                         out.term_stride());
  });
}

}  // namespace nybl::cpu
