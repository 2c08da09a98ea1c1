// The one argument of every GEMM kernel.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>

#include "core/problem.h"
#include "hopper/convert/tier.h"
#include "hopper/plan/tiles.h"
#include "hopper/scheduler/progress.h"
#include "hopper/scheduler/schedule.h"

namespace nybl::hopper {

/// How an operand reaches shared memory: by TMA, as it lies; element by element; or row by row.
enum class LoadPath : std::uint8_t { k_major, mn_major, non_tma, gathered };

/// The load path for a matrix of `rows` × `cols` elements of `element_bytes`. TMA needs one dense
/// dimension, and the start and all other strides at multiples of 16 bytes.
NYBL_HOST_DEVICE LoadPath load_path_for(const core::Array& array, std::int64_t groups,
                                        std::int64_t rows, std::int64_t cols, int element_bytes) {
  const auto fits = [element_bytes](std::int64_t size, std::int64_t stride) {
    return size <= 1 || (stride > 0 && stride < 1LL << 38 && stride * element_bytes % 16 == 0);
  };
  if (reinterpret_cast<std::uintptr_t>(array.data) % 16 != 0 || !fits(groups, array.group_stride)) {
    return LoadPath::non_tma;
  }
  if (array.col_stride == 1 && fits(rows, array.row_stride)) return LoadPath::k_major;
  if (array.row_stride == 1 && fits(cols, array.col_stride)) return LoadPath::mn_major;
  return LoadPath::non_tma;
}

/// Room for the partial sums of split tiles: a slot for each block, and a flag for each warp.
inline constexpr int kMaxSms = 144;
inline constexpr int kMaxBlocks = 2 * kMaxSms;
inline constexpr int kFlagsPerBlock = 8;
inline constexpr std::size_t kPartialBytes = std::size_t{kMaxSms} << 17;

struct SplitScratch {
  float* partials = nullptr;
  std::uint64_t* flags = nullptr;
  /// What a raised flag holds. It is 64 random bits, so a dirty workspace needs no clearing.
  std::uint64_t raised = 0;
};

/// Each block of a list rewrites tensor maps of its own, in a ring that outlasts its stages.
inline constexpr int kListMapSlots = 16;

struct ListParams {
  const DeviceListProblem* problems = nullptr;
  CUtensorMap* maps = nullptr;  ///< [block][slot][x, w]
  TensormapUpdate update = TensormapUpdate::smem;
};

/// Which code an epilogue runs. The first two are unrolled and short.
enum class EpilogueForm : std::uint8_t {
  plain,    ///< A bias; or SwiGLU with no bias, limit or offset.
  full,     ///< A bias and routing weights; or any SwiGLU.
  general,  ///< Any activation, with routing weights for x.
};

inline constexpr int kX = 0, kW = 1, kUp = 2, kLastX = 3;
/// The input that holds the scales of unpacked weights.
inline constexpr int kPlainScales = kUp;

/// Which of the maps is for the output: up's, unless that is in use.
constexpr int out_map_index(OperandKind kind, Family family) {
  return family == Family::gated && !is_packed(kind) ? kLastX : kUp;
}

/// Past 1 KiB, a small feed-forward block measures about 2% slower.
struct GemmParams {
  CUtensorMap maps[3];  ///< Indexed by kX, kW and kUp, like `inputs`.
  union {
    CUtensorMap last_x_map{};  ///< For a dense GEMM. It follows `maps`, as if at kLastX.
    ListParams list;
  };
  core::Array inputs[3];
  LoadPath x_path = LoadPath::k_major;
  LoadPath w_path = LoadPath::k_major;
  /// TMA takes longer over rows past the end of x than over real ones. So K-major boxes are no
  /// higher than x, and unless `last_x_box_rows` is 0 the last has a map of its own.
  int x_box_rows = kTokenStep;
  int last_x_box_rows = 0;
  /// 1 where x is a sum of two terms: its k-blocks then alternate between two groups of its map.
  int log_x_terms = 0;

  const std::int32_t* x_rows = nullptr;  ///< For the gathered path: where each row is in x.

  int m = 0;
  int n = 0;
  int k = 0;
  int k_blocks = 0;
  int groups = 1;  ///< Or a list's problems.
  core::Array ends{};
  bool zero_tail = false;
  bool schedules_early = false;  ///< Whether the tiles are known before the previous kernel ends.
  bool weights_are_settled = false;  ///< Whether they and the biases may be read before it ends.
  bool streams_weights = false;      ///< Whether L2 may drop them first.
  bool prefetches_maps = false;
  bool has_usual_output = false;  ///< See `Output::is_usual`.
  bool gives_head_start = false;  ///< See head_start.cuh.
  bool takes_head_start = false;
  int prefetch_k_blocks = 0;  ///< Of weights, to ask L2 for while the previous kernel ends.
  int stages = 0;
  int stage_tokens = 0;   ///< What a stage of one k-block has room for.
  int staging_bytes = 0;  ///< For each consumer, in a tile that may store by TMA.

  int log_cluster_m = 0;
  int log_cluster_n = 0;
  SplitPolicy split{};
  int finished_tokens = 0;  ///< What each block stores of a tile that is split in a cluster.
  SplitScratch scratch{};
  TierGate gate{};

  const float* x_factors = nullptr;  ///< For 8-bit operands: [m], and [groups][n] twice.
  union {
    const float* w_factors[2] = {};  ///< Or the first group's, within packed weights.
    Int4Layout int4;
  };
  bool has_biases = false;
  core::Array biases[2];
  EpilogueForm form = EpilogueForm::plain;
  Activation activation{};
  const float* row_weights = nullptr;  ///< For x if there is an activation, or else for out.
  core::MutableArray out{};
  const std::int32_t* out_rows = nullptr;  ///< Where each row goes, if not to its own place.
  Progress* progress = nullptr;  ///< In an expert layer. The first GEMM's lies before the second's.
};

static_assert(offsetof(GemmParams, last_x_map) == kLastX * sizeof(CUtensorMap));
static_assert(sizeof(GemmParams) <= 1024);

}  // namespace nybl::hopper
