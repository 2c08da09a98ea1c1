// Fills one stage with swizzled tiles: the activations always, and weights that need no decoding.
#pragma once

#include "hopper/gemm/work.cuh"
#include "hopper/ptx/copy.cuh"

namespace nybl::hopper {

/// The blocks of a cluster that need the same bytes take turns to load them for all.
struct Sharing {
  std::uint16_t receivers;
  int turn;
  int turn_mask;

  static __device__ Sharing of_activations(ClusterPlace place) {
    return {static_cast<std::uint16_t>(place.log_n * 0b11 << (place.rank & ~1)), place.n(),
            place.log_n};
  }

  static __device__ Sharing of_weights(ClusterPlace place) {
    const int pair = place.log_n == 0 ? 0b11 : 0b101 << place.n();
    return {static_cast<std::uint16_t>(place.log_m * pair), place.m(), place.log_m};
  }

  __device__ bool is_mine(int box) const { return (box & turn_mask) == turn; }
};

/// The chunks that one stage holds of a work, and the barrier that counts their bytes.
struct StageLoad {
  const Work& work;
  Input inputs[3];  ///< Indexed by kX, kW, kUp.
  int weight_group;
  int first_chunk;
  int chunks;
  int log_x_terms;
  bool streams_weights;
  ClusterPlace place;
  ptx::Barrier& full;

  /// Calls `visit(slab, its matrix, its first feature)` for those that the work uses.
  template <class Tile, class Visit>
  __device__ __forceinline__ void for_each_slab(Visit visit) const {
#pragma unroll
    for (int slab = 0; slab < Tile::kAllSlabs; ++slab) {
      if (Tile::first_feature(slab) >= work.region.features) break;
      visit(slab, inputs[kW + Tile::matrix(slab)], work.region.feature + Tile::first_feature(slab));
    }
  }
};

/// Copies `rows` rows of a 16-bit matrix's chunk into the layout that TMA gives a K-major one.
/// The whole producer warpgroup calls it.
__device__ __forceinline__ void copy_by_hand(std::byte* tile, const Input& input, int group,
                                             int first_row, int rows, int chunk, Seat seat) {
  const auto* data = static_cast<const std::uint16_t*>(input.array.data);
  const int valid = input.k - chunk * 64;
  // Neighbouring threads follow the shorter stride.
  const bool along_k = llabs(input.array.col_stride) <= llabs(input.array.row_stride);
#pragma unroll 1
  for (int i = seat.thread(); i < core::round_up(rows, 16) * 8; i += kWarpgroupThreads) {
    const int row = along_k ? i / 8 : i / 128 * 16 + i % 16;
    const int unit = along_k ? i % 8 : i / 16 % 8;
    if (row >= rows) continue;
    const std::uint16_t* source =
        data + input.array.offset(group, first_row + row, std::int64_t{chunk} * 64 + unit * 8);
    std::uint32_t values[8];
#pragma unroll
    for (int j = 0; j < 8; ++j, source += input.array.col_stride) {
      values[j] = unit * 8 + j < valid ? *source : 0;
    }
    *reinterpret_cast<uint4*>(tile + row * kChunkBytes + (unit ^ row % 8) * 16) = {
        values[0] | values[1] << 16, values[2] | values[3] << 16, values[4] | values[5] << 16,
        values[6] | values[7] << 16};
  }
}

/// Each `load` returns the bytes that the stage gets, those that other blocks send included.
template <class Tile, int kChunkElements>
struct SwizzledActivations {
  static __device__ __forceinline__ int load(typename Tile::StageX& stage, const StageLoad& load) {
    const Region& region = load.work.region;
    const Sharing sharing = Sharing::of_activations(load.place);
    const bool k_major = Tile::kTokens < kSlabRows || load.work.x_route == Route::k_major;
    const int box_rows = k_major ? Tile::kTokenStep : kSlabRows;
    const int rows = (region.tokens + box_rows - 1) & -box_rows;
#pragma unroll 1
    for (int row = sharing.turn * box_rows; row < rows; row += box_rows << sharing.turn_mask) {
#pragma unroll
      for (int c = 0; c < Tile::kChunks; ++c) {
        const int chunk = load.first_chunk + c;
        const int k = (chunk >> load.log_x_terms) * kChunkElements;
        const int token = region.token + row;
        ptx::load_box(stage[c] + row * kChunkBytes, load.inputs[kX].map,
                      {k_major ? k : token, k_major ? token : k, chunk & load.log_x_terms},
                      load.full, sharing.receivers, false);
      }
    }
    return rows * Tile::kChunks * kChunkBytes;
  }

  static __device__ __forceinline__ void copy(typename Tile::StageX& stage, const StageLoad& load,
                                              Seat seat) {
#pragma unroll 1
    for (int c = 0; c < Tile::kChunks; ++c) {
      copy_by_hand(stage[c], load.inputs[kX], 0, load.work.region.token, load.work.region.tokens,
                   load.first_chunk + c, seat);
    }
  }
};

template <class Tile, int kChunkElements>
struct SwizzledWeights {
  static __device__ __forceinline__ int load(typename Tile::StageW& stage, const StageLoad& load) {
    const Sharing sharing = Sharing::of_weights(load.place);
    int bytes = 0;
    load.for_each_slab<Tile>([&](int slab, const Input& w, int feature) {
      bytes += Tile::kChunks * Tile::kSlabBytes;
      if (!sharing.is_mine(slab)) return;
      for_each_box(feature, load, [&](int c, const std::int32_t(&corner)[3]) {
        ptx::load_box(stage[slab][c], w.map, corner, load.full, sharing.receivers,
                      load.streams_weights);
      });
    });
    return bytes;
  }

  static __device__ __forceinline__ void prefetch(const StageLoad& load) {
    load.for_each_slab<Tile>([&](int, const Input& w, int feature) {
      for_each_box(feature, load,
                   [&](int, const std::int32_t(&corner)[3]) { ptx::prefetch_box(w.map, corner); });
    });
  }

  static __device__ __forceinline__ void copy(typename Tile::StageW& stage, const StageLoad& load,
                                              Seat seat) {
    const Region& region = load.work.region;
#pragma unroll
    for (int matrix = 0; matrix < Tile::kMatrices; ++matrix) {
#pragma unroll 1
      for (int i = 0; i < Tile::kAllSlabs / Tile::kMatrices * Tile::kChunks; ++i) {
        const int slab = i / Tile::kChunks * Tile::kMatrices + matrix;
        const int offset = Tile::first_feature(slab);
        copy_by_hand(stage[slab][i % Tile::kChunks], load.inputs[kW + matrix], load.weight_group,
                     region.feature + offset, min(region.features - offset, kSlabRows),
                     load.first_chunk + i % Tile::kChunks, seat);
      }
    }
  }

 private:
  template <class Visit>
  static __device__ __forceinline__ void for_each_box(int feature, const StageLoad& load,
                                                      Visit visit) {
    const bool k_major = load.work.w_route == Route::k_major;
#pragma unroll
    for (int c = 0; c < Tile::kChunks; ++c) {
      const int k = (load.first_chunk + c) * kChunkElements;
      visit(c, {k_major ? k : feature, k_major ? feature : k, load.weight_group});
    }
  }
};

}  // namespace nybl::hopper
