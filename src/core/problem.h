// What `ops` hands to a back end: checked arguments as plain data, which kernels can take by value.
#pragma once

#include <cstdint>
#include <span>

#include "core/arithmetic.h"
#include "nybl/feed_forward.h"
#include "nybl/gemm.h"
#include "nybl/options.h"

namespace nybl::core {

/// Elements addressed by (group, row, column). Strides count elements and may be zero or negative.
template <class Void>
struct BasicArray {
  Void* data = nullptr;
  DType dtype = DType::u8;
  std::int64_t group_stride = 0;
  std::int64_t row_stride = 0;
  std::int64_t col_stride = 0;

  NYBL_HOST_DEVICE std::int64_t offset(std::int64_t group, std::int64_t row,
                                       std::int64_t col) const {
    return group * group_stride + row * row_stride + col * col_stride;
  }
};

using Array = BasicArray<const void>;
using MutableArray = BasicArray<void>;

enum class Storage : std::uint8_t {
  strided,
  preshuffled,  ///< MXFP4 in aiter's order; each `row_stride` is the length of a padded row.
  packed,       ///< The back end's own layout, at `values.data`.
};

/// `groups` matrices of `rows` × `cols` elements, of a float type or MXFP4.
struct Matrix {
  DType dtype = DType::bf16;
  Storage storage = Storage::strided;
  std::int64_t groups = 1;
  std::int64_t rows = 0;
  std::int64_t cols = 0;
  Array values{};  ///< For MXFP4, the code bytes.
  Array scales{};
};

/// Where a whole `Matrix` is written, strided. `scales` is used for MXFP4 only.
struct Destination {
  MutableArray values{};
  MutableArray scales{};
};

/// One product for each group of rows: out = x·wᵀ + bias, or, if `gated`,
/// out = activation(x·wᵀ + bias, x·upᵀ + up_bias). M and N are positive; K may be 0.
struct GemmProblem {
  Matrix x{};
  Matrix w{};
  Array bias{};  ///< Addressed (group, 0, feature); null for none.
  MutableArray out{};

  bool grouped = false;
  Array ends{};  ///< i32, addressed (0, 0, group). On a GPU they are unchecked, and get clamped.
  bool zero_tail = true;  ///< Whether rows past the last end must be written.

  bool gated = false;
  Matrix up{};  ///< The type and shape of `w`, but its own storage and strides.
  Array up_bias{};
  Activation activation{};
  /// Whether the call before on this stream is the gated product that writes `x`.
  bool follows_gated = false;

  /// The config may be partial, and then agrees with at least one of the back end's.
  Options options{};

  std::int64_t m() const { return x.rows; }
  std::int64_t n() const { return w.rows; }
  std::int64_t k() const { return w.cols; }
};

struct ListProblems {
  std::span<const DeviceListProblem> entries;
  bool on_device = false;  ///< Then the host may only count `entries`. Never set for the CPU.
  DType in_dtype = DType::bf16;
  DType out_dtype = DType::bf16;
  Options options{};
};

/// Sorts the (token, choice) pairs by expert, stably, and copies each pair's row of `x` there.
struct DispatchProblem {
  Matrix x{};   ///< Float, [tokens, features].
  Array ids{};  ///< Addressed (0, token, choice).
  int top_k = 0;
  int experts = 0;
  MutableArray sorted_x{};       ///< [tokens·top_k, features]; rows are dense and 16-byte aligned.
  std::int32_t* ends = nullptr;  ///< [experts]
  std::int32_t* sorted_row = nullptr;  ///< [tokens·top_k]: each pair's row, or −1 if skipped.
};

/// out[t] = Σ weights[t, j] · sorted_y[sorted_row[t, j]], in FP32 and in the order of j.
struct CombineProblem {
  Array sorted_y{};  ///< Rows are dense and 16-byte aligned.
  const std::int32_t* sorted_row = nullptr;
  Array weights{};  ///< Addressed (0, token, choice).
  std::int64_t tokens = 0;
  std::int64_t features = 0;
  int top_k = 0;
  MutableArray out{};
};

struct RouteProblem {
  Array logits{};
  Array bias{};  ///< Addressed (0, 0, expert); null for none.
  std::int64_t tokens = 0;
  int experts = 0;
  int top_k = 0;
  Routing routing{};
  MutableArray ids{};
  MutableArray weights{};
};

}  // namespace nybl::core
