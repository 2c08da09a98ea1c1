#include "cpu/quantize.h"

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

}  // namespace

void quantize(const core::Matrix& x, const core::Destination& out, Rounding rounding) {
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
