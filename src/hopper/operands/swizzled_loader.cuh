// Fills one stage with swizzled tiles: the activations always, and weights that need no decoding.
#pragma once

#include "hopper/operands/load_job.cuh"

namespace nybl::hopper {

/// Two blocks of a cluster that need the same bytes each multicast one half.
struct Multicast {
  std::uint16_t receivers;
  bool is_mine;

  static __device__ Multicast of_activations(ClusterPlace place, int half) {
    return {static_cast<std::uint16_t>(place.log_n * 0b11 << (place.rank & ~1)),
            (half & place.log_n) == place.n()};
  }

  static __device__ Multicast of_weights(ClusterPlace place, int half) {
    const int pair = place.log_n == 0 ? 0b11 : 0b101 << place.n();
    return {static_cast<std::uint16_t>(place.log_m * pair), (half & place.log_m) == place.m()};
  }
};

/// Copies `rows` rows of a 16-bit matrix's k-block into the layout that TMA gives a K-major one.
/// `kThreads` threads share the work.
template <int kThreads>
__device__ __forceinline__ void copy_without_tma(std::byte* tile, const Input& input, int group,
                                                 int first_row, int rows, int k_block, int thread) {
  const auto* data = static_cast<const std::uint16_t*>(input.array.data);
  const int valid = input.k - k_block * 64;
  // Neighbouring threads follow the shorter stride.
  const bool along_k = llabs(input.array.col_stride) <= llabs(input.array.row_stride);
#pragma unroll 1
  for (int i = thread; i < core::round_up(rows, 16) * 8; i += kThreads) {
    const int row = along_k ? i / 8 : i / 128 * 16 + i % 16;
    const int unit = along_k ? i % 8 : i / 16 % 8;
    if (row >= rows) continue;
    const std::uint16_t* source =
        data + input.array.offset(group, first_row + row, std::int64_t{k_block} * 64 + unit * 8);
    std::uint32_t values[8];
#pragma unroll
    for (int j = 0; j < 8; ++j, source += input.array.col_stride) {
      values[j] = unit * 8 + j < valid ? *source : 0;
    }
    *reinterpret_cast<uint4*>(tile + row * kKBlockBytes + (unit ^ row % 8) * 16) = {
        values[0] | values[1] << 16, values[2] | values[3] << 16, values[4] | values[5] << 16,
        values[6] | values[7] << 16};
  }
}

/// Each `load` returns the bytes of this warp's boxes, whichever block sends them.
template <class Tile, int kKBlockElements>
class SwizzledActivations {
 public:
  __device__ __forceinline__ explicit SwizzledActivations(const LoadJob& job)
      : map_(static_cast<const CUtensorMap*>(job.x.map)),
        multicast_(Multicast::of_activations(job.options.place, job.half)),
        k_major_(!kMayBeTransposed || job.options.x_path == LoadPath::k_major),
        log_terms_(job.options.log_x_terms),
        box_rows_(k_major_ ? Tile::kTokenStep : kSlabRows),
        first_row_(job.half * box_rows_),
        token_(job.work.bounds.token + first_row_) {
    const TileBounds& bounds = job.work.bounds;
    const int steps = core::ceil_div(bounds.tokens, Tile::kTokenStep);
    const int boxes = job.own(k_major_ ? steps : (steps + 1) >> 1);
    int rows = boxes * (k_major_ ? job.params.x_box_rows : kSlabRows);
    if (job.options.last_x_box_rows > 0 && bounds.token + bounds.tokens == job.params.m &&
        boxes > 0 && steps % 2 != job.half) {
      last_box_ = boxes - 1;
      rows += job.options.last_x_box_rows - Tile::kTokenStep;
    }
    bytes_ = rows * Tile::kKBlocks * kKBlockBytes;
    boxes_ = multicast_.is_mine ? boxes : 0;
  }

  __device__ __forceinline__ int load(typename Tile::StageX& stage, int first_k_block,
                                      ptx::Mbarrier& full) const {
#pragma unroll
    for (int box = 0; box < core::ceil_div(Tile::kTokens, 2 * Tile::kTokenStep); ++box) {
      if (box >= boxes_) break;
#pragma unroll
      for (int c = 0; c < Tile::kKBlocks; ++c) {
        const int k = ((first_k_block + c) >> log_terms_) * kKBlockElements;
        const int row = 2 * box * box_rows_;
        ptx::cp_async_bulk_tensor(stage[c] + (first_row_ + row) * kKBlockBytes,
                                  map_ + (box == last_box_ ? kLastX : kX),
                                  {k_major_ ? k : token_ + row, k_major_ ? token_ + row : k,
                                   (first_k_block + c) & log_terms_},
                                  full, multicast_.receivers, ptx::kEvictNormal);
      }
    }
    return bytes_;
  }

  static __device__ __forceinline__ void copy(typename Tile::StageX& stage, const LoadJob& job,
                                              int first_k_block) {
#pragma unroll 1
    for (int c = 0; c < Tile::kKBlocks; ++c) {
      copy_without_tma<64>(stage[c], job.x, 0, job.work.bounds.token, job.work.bounds.tokens,
                           first_k_block + c, job.half * 32 + job.lane);
    }
  }

 private:
  static constexpr bool kMayBeTransposed =
      Tile::kLayout.loads_transposed_x() && kKBlockElements == 64;

  const CUtensorMap* map_;
  Multicast multicast_;
  bool k_major_;
  int log_terms_;
  int box_rows_;
  int first_row_;
  int token_;
  int boxes_;
  int last_box_ = -1;  ///< Of all of x, if it is this warp's and is lower than the others.
  int bytes_;
};

template <class Tile, int kKBlockElements>
class SwizzledWeights {
 public:
  __device__ __forceinline__ explicit SwizzledWeights(const LoadJob& job)
      : map_(job.w.map),
        policy_(job.weight_policy()),
        multicast_(Multicast::of_weights(job.options.place, job.half)),
        k_major_(kKBlockElements > 64 || kBoxRows < kSlabRows ||
                 job.options.w_path == LoadPath::k_major),
        half_(job.half),
        feature_(job.work.bounds.feature + Tile::first_feature(job.half)),
        group_(job.weight_group),
        slabs_(multicast_.is_mine ? job.own_slabs<Tile>() : 0),
        bytes_(job.own_slabs<Tile>() * Tile::kKBlocks * kBoxRows * kKBlockBytes) {}

  __device__ __forceinline__ int load(typename Tile::StageW& stage, int first_k_block,
                                      ptx::Mbarrier& full) const {
    for_each_box(first_k_block, [&](int slab, int c, const std::int32_t(&corner)[3]) {
      ptx::cp_async_bulk_tensor(box(stage, slab, c), map_, corner, full, multicast_.receivers,
                                policy_);
    });
    return bytes_;
  }

  __device__ __forceinline__ void prefetch(int first_k_block) const {
    for_each_box(first_k_block, [&](int, int, const std::int32_t(&corner)[3]) {
      ptx::cp_async_bulk_prefetch_tensor(map_, corner);
    });
  }

  static __device__ __forceinline__ void copy(typename Tile::StageW& stage, const LoadJob& job,
                                              int first_k_block) {
    // Gate and up have a warp each.
    constexpr int kWarps = 2 / Tile::kMatrices;
    const TileBounds& bounds = job.work.bounds;
#pragma unroll 1
    for (int i = 0; i < Tile::kFeatures / kBoxRows * Tile::kKBlocks; ++i) {
      const int slab = i / Tile::kKBlocks * Tile::kMatrices + Tile::matrix(job.half);
      const int offset = Tile::first_feature(slab);
      copy_without_tma<32 * kWarps>(
          box(stage, slab, i % Tile::kKBlocks), job.w, job.weight_group, bounds.feature + offset,
          min(bounds.features - offset, kSlabRows), first_k_block + i % Tile::kKBlocks,
          job.half % kWarps * 32 + job.lane);
    }
  }

 private:
  /// Where gate and up share a slab, each half counts as a slab here.
  static constexpr int kBoxRows = std::min(Tile::kFeatures, kSlabRows);
  static_assert(kBoxRows == kSlabRows || Tile::kKBlocks == 1);

  static __device__ std::byte* box(typename Tile::StageW& stage, int slab, int k_block) {
    return stage[0][0] + (slab * Tile::kKBlocks + k_block) * kBoxRows * kKBlockBytes;
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_box(int first_k_block, Visit visit) const {
#pragma unroll
    for (int slab = 0; slab < Tile::kAllSlabs; slab += 2) {
      if (slab / 2 >= slabs_) break;
#pragma unroll
      for (int c = 0; c < Tile::kKBlocks; ++c) {
        const int k = (first_k_block + c) * kKBlockElements;
        const int feature = feature_ + Tile::first_feature(slab);
        visit(slab + half_, c, {k_major_ ? k : feature, k_major_ ? feature : k, group_});
      }
    }
  }

  const void* map_;
  std::uint64_t policy_;
  Multicast multicast_;
  bool k_major_;
  int half_;
  int feature_;
  int group_;
  int slabs_;
  int bytes_;
};

}  // namespace nybl::hopper
