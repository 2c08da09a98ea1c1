// What `ops` hands to a back end: checked arguments as plain data, which kernels can take by value.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "core/arithmetic.h"
#include "formats/table.h"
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

inline Array read_only(const MutableArray& array) {
  return {array.data, array.dtype, array.group_stride, array.row_stride, array.col_stride};
}

enum class Storage : std::uint8_t {
  strided,
  preshuffled,  ///< MXFP4 in aiter's order; each `row_stride` is the length of a padded row.
  packed,       ///< The back end's own layout, at `values.data`.
};

/// `groups` matrices of `rows` × `cols` elements.
struct Matrix {
  Format format = Format::bf16;
  Storage storage = Storage::strided;
  std::int64_t groups = 1;
  std::int64_t rows = 0;
  std::int64_t cols = 0;
  Array values{};  ///< Of the format's `stored_as` type, which is set even where `data` is not.
  Array scales{};
  // Only `Scaled` formats have these. Packed ones keep the arrays in their own bytes.
  Scaling scaling{};
  Array zeros{};
  Array global_scales{};  ///< Addressed (0, 0, group).

  bool is_empty() const { return groups == 0 || rows == 0 || cols == 0; }
};

/// Where a whole `Matrix` is written, strided.
struct Destination {
  MutableArray values{};
  MutableArray scales{};
  Format format = Format::mxfp4;
  Scaling scaling{};
  MutableArray zeros{};
  MutableArray global_scales{};
};

/// One product for each group of rows. With s = x_weights·(x·wᵀ) + bias, and u the same from `up`,
///
///   out = out_weights·s, or activation(s), or if `gated` activation(s, u),
///
/// all in FP32 and rounded once. M and N are positive; K may be 0.
struct GemmProblem {
  Matrix x{};
  Matrix w{};
  Array bias{};  ///< Addressed (group, 0, feature); null for none.
  MutableArray out{};

  bool grouped = false;
  Array ends{};           ///< i32, addressed (0, 0, group). Only the CPU's have been checked.
  bool zero_tail = true;  ///< Whether rows past the last end must be written.

  std::optional<Activation> activation{};
  bool gated = false;  ///< Only with an activation.
  Matrix up{};         ///< The format and shape of `w`, but its own storage and strides.
  Array up_bias{};

  // A factor for each row, or null for 1. Only a grouped product of float x has them.
  const float* x_weights = nullptr;    ///< Only with an activation.
  const float* out_weights = nullptr;  ///< Only without one.

  /// The config may be partial, and then agrees with at least one of the back end's.
  Options options{};

  std::int64_t m() const { return x.rows; }
  std::int64_t n() const { return w.rows; }
  std::int64_t k() const { return w.cols; }
  bool has_output() const { return m() > 0 && n() > 0; }
};

/// A feed-forward block, dense or grouped. The hidden activations, `up.out` and `down.x`, have
/// their types and sizes but no memory. Its output is not empty, but H may be 0.
struct BlockProblem {
  GemmProblem up;
  GemmProblem down;
};

/// Which experts each token chose. A (token, choice) pair is skipped unless it names an expert.
struct Choices {
  Array ids{};  ///< i32 or i64, addressed (0, token, choice), like `weights`.
  Array weights{};
  int top_k = 0;
  int experts = 0;
  Array expert_map{};  ///< i32, addressed (0, 0, id); null where ids are the experts' indices.
  int id_count = 0;    ///< The length of `expert_map`, or `experts`.

  /// The index of the expert that `id` names, or −1.
  NYBL_HOST_DEVICE int expert_of(std::int64_t id) const {
    if (id < 0 || id >= id_count) return -1;
    if (expert_map.data == nullptr) return static_cast<int>(id);
    const int expert =
        static_cast<const std::int32_t*>(expert_map.data)[id * expert_map.col_stride];
    return expert >= 0 && expert < experts ? expert : -1;
  }
};

/// A whole expert layer, which is not empty. `out` may be the same memory as `x`.
struct MoeProblem {
  Matrix x{};  ///< Float, [tokens, D].
  Choices choices{};
  bool weigh_input = false;
  BlockProblem experts{};  ///< Over tokens·top_k rows. Only the weights and biases have memory.
  MutableArray out{};
  std::optional<Matrix> fp8_x{};  ///< If any, `ops` makes `x` from it. Back ends need not look.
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
  Matrix x{};  ///< Float, [tokens, features].
  Choices choices{};
  MutableArray sorted_x{};       ///< [tokens·top_k, features]; rows are dense and 16-byte aligned.
  std::int32_t* ends = nullptr;  ///< [experts]
  std::int32_t* sorted_row = nullptr;     ///< [tokens·top_k]: each pair's row, or −1 if skipped.
  float* sorted_weights = nullptr;        ///< [tokens·top_k]: each row's routing weight,
  std::int32_t* sorted_tokens = nullptr;  ///< and its token, for a back end that needs it.
};

/// out[t] = Σ sorted_y[sorted_row[t, j]], in FP32 and in the order of j.
struct CombineProblem {
  Array sorted_y{};  ///< Rows are dense and 16-byte aligned.
  const std::int32_t* sorted_row = nullptr;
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
