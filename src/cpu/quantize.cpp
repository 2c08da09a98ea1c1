#include "cpu/quantize.h"

#include <algorithm>
#include <array>

#include "core/scaled.h"
#include "cpu/rows.h"
#include "cpu/select.h"
#include "cpu/threads.h"

namespace nybl::cpu {
namespace {

/// Calls `body(piece, values)` for all of a matrix, on all threads.
template <class Body>
void read_all(const core::Matrix& matrix, const Body& body) {
  parallel_for(matrix.groups * matrix.rows, matrix.cols, [&](std::int64_t index) {
    const Run row{index / matrix.rows, index % matrix.rows, 0, matrix.cols};
    for_each_piece(row, [&](const Run& piece) {
      Piece<float> values;
      read_blocks(matrix, piece, values.data());
      body(piece, values.data());
    });
  });
}

void merge(const core::Range& part, core::Range& whole) {
  whole.low = std::min(whole.low, part.low);
  whole.high = std::max(whole.high, part.high);
  whole.is_finite = whole.is_finite && part.is_finite;
}

/// Adds a run to the ranges of its blocks. It is one block, or several that fit in a piece.
void add_ranges(const core::Matrix& x, const Run& run, std::int64_t block_cols,
                core::Range* ranges) {
  const auto range_of = kernels().range_of;
  for_each_piece(run, [&](const Run& piece) {
    Piece<float> values;
    read_blocks(x, piece, values.data());
    core::Range* range = ranges;
    for (std::int64_t col = 0; col < piece.count; col += block_cols) {
      merge(range_of(&values[col], static_cast<int>(std::min(block_cols, piece.count - col))),
            *range++);
    }
  });
}

/// Of `rows` rows from `first` down, on all threads.
core::Range shared_range(const core::Matrix& x, const Run& first, std::int64_t rows) {
  core::Range whole;
  run_team(rows * first.count > kElementsWorthThreads, [&] {
    core::Range part;
#pragma omp for schedule(static) nowait
    for (std::int64_t row = first.row; row < first.row + rows; ++row) {
      add_ranges(x, {first.group, row, first.col, first.count}, first.count, &part);
    }
#pragma omp critical(nybl_cpu_range)
    merge(part, whole);
  });
  return whole;
}

/// A task is one block, or as many side by side as fit in a piece.
void write_scales(const core::Matrix& x, const core::Destination& out) {
  const std::int64_t height = std::min<std::int64_t>(out.scaling.block.rows, x.rows);
  const std::int64_t width = std::min<std::int64_t>(out.scaling.block.cols, x.cols);
  const std::int64_t span = std::max(width, kPieceElements / width * width);
  const std::int64_t down = core::ceil_div(x.rows, height);
  const std::int64_t across = core::ceil_div(x.cols, span);
  // Threads share a block that is too large to leave to one of them.
  const bool shares = height > 1 && height * width > 8 * kElementsWorthThreads;
  const auto task = [&](std::int64_t index) {
    const std::int64_t band = index / across % down;
    const std::int64_t col = index % across * span;
    Run run{index / across / down, band * height, col, std::min(span, x.cols - col)};
    const std::int64_t rows = std::min(height, x.rows - run.row);
    std::array<core::Range, kPieceElements / kHalfElements> ranges;
    for (std::int64_t i = 0; shares && i * width < run.count; ++i) {
      ranges[i] = shared_range(
          x, {run.group, run.row, col + i * width, std::min(width, run.count - i * width)}, rows);
    }
    for (std::int64_t row = 0; !shares && row < rows; ++row, ++run.row) {
      add_ranges(x, run, width, ranges.data());
    }
    for (std::int64_t i = 0; i * width < run.count; ++i) {
      core::store_scale(out, {run.group, band, col / width + i}, ranges[i]);
    }
  };
  const std::int64_t tasks = x.groups * down * across;
  if (!shares) return parallel_for(tasks, height * span, task);
  const DefaultFloatEnvironment environment;
  for (std::int64_t index = 0; index < tasks; ++index) task(index);
}

void quantize_scaled(const core::Matrix& x, const core::Destination& out) {
  for (std::int64_t group = 0; has_global_scale(out.format) && group < x.groups; ++group) {
    const DefaultFloatEnvironment environment;
    core::store_global_scale(out, group, shared_range(x, {group, 0, 0, x.cols}, x.rows));
  }
  if (x.is_empty()) return;
  write_scales(x, out);
  const core::Matrix scaled{.format = out.format,
                            .groups = x.groups,
                            .rows = x.rows,
                            .cols = x.cols,
                            .scales = core::read_only(out.scales),
                            .scaling = out.scaling,
                            .zeros = core::read_only(out.zeros),
                            .global_scales = core::read_only(out.global_scales)};
  read_all(x, [&](const Run& piece, const float* values) {
    Piece<std::uint8_t> codes;
    kernels().encode(values, static_cast<int>(block_count(piece.count)),
                     PieceScales(scaled, piece).view(), codes.data());
    write_raw(codes.data(), out.values, codes_of(out.format, piece));
  });
}

}  // namespace

void quantize(const core::Matrix& x, const core::Destination& out, Rounding rounding) {
  if (is_scaled(out.format)) return quantize_scaled(x, out);
  read_all(x, [&](const Run& piece, const float* values) {
    CodePiece q;
    kernels().quantize(values, static_cast<int>(block_count(piece.count)), rounding, q.codes.data(),
                       q.scales.data());
    write_raw(q.codes.data(), out.values, codes_of(piece));
    write_raw(q.scales.data(), out.scales, scales_of(piece));
  });
}

void dequantize(const core::Matrix& q, const core::MutableArray& out) {
  read_all(q, [&](const Run& piece, const float* values) { write_floats(values, out, piece); });
}

}  // namespace nybl::cpu
