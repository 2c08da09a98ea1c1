// From a warpgroup's registers to the output. Sums lie transposed, features down and tokens across,
// so they pass through shared memory, one slab and one step of tokens at a time.
#pragma once

#include "hopper/element.cuh"
#include "hopper/gemm/work.cuh"
#include "hopper/ptx/copy.cuh"

namespace nybl::hopper {

template <class Tile, class Epilogue>
class TileStore {
 public:
  TileStore() = default;

  /// Works out the usual case's addresses. Nothing is read or written yet.
  __device__ __forceinline__ TileStore(const Output& out, const Region& region, Seat seat)
      : out_(out), region_(region), seat_(seat) {
    const int write_token = seat.lane / 16 * 8 + seat.lane % 8;
    const int write_unit = seat.warp * 2 + seat.lane / 8 % 2;
    const int read_token = seat.thread() / 8;
    const int read_unit = seat.thread() % 8;
    write_at_ = write_token * 128 + (write_unit ^ write_token % 8) * 16;
    read_at_ = read_token * 128 + (read_unit ^ read_token % 8) * 16;
    const int feature = first_feature(0) + Tile::feature_of(read_unit * 8);
    const int token = read_token + Tile::first_token_of(read_unit * 8);
    tokens_left_ = region.tokens - token;
    features_left_ = region.features - feature;
    target_ = static_cast<std::uint16_t*>(out.array.data) +
              (std::int64_t{region.token} + token) * out.array.row_stride + region.feature +
              feature;
    is_usual_ = out.array.dtype != DType::f32 && out.beta == 0 && region.features % 8 == 0 &&
                has_vector_rows(out.array, 2);
  }

  __device__ __forceinline__ void store(const typename Tile::Sums& sums, const Epilogue& epilogue,
                                        std::byte* staging) {
    staging_ = staging;
    ptx::sync_warpgroup(seat_.warpgroup);  // Whoever used the staging area has left it.
    if (is_usual_) [[likely]] {
      epilogue.at_its_cheapest([&](const auto& cheapest) { store_16_bit_rows(sums, cheapest); });
    } else {
      store_anything(sums, epilogue);
    }
  }

 private:
  static constexpr int kStep = Tile::kTokenStep;
  static constexpr int kSteps = Tile::kTokens / kStep;
  static constexpr int kSlabs = Epilogue::kOutputSlabs;

  __device__ int first_feature(int slab) const {
    return Tile::first_feature(Tile::slab_of(seat_.warpgroup, slab));
  }

  /// The usual case. A token's 64 features are one swizzled line, and two halves of the staging
  /// area take turns, so that one barrier a step is enough.
  template <class Cheapest>
  __device__ __forceinline__ void store_16_bit_rows(const typename Tile::Sums& sums,
                                                    const Cheapest& epilogue) {
    std::byte* write_at = staging_ + write_at_;
    const std::byte* read_at = staging_ + read_at_;
    std::uint16_t* target = target_;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step * kStep >= region_.tokens) break;
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        const int half = (step * kSlabs + slab) % 2 * kStep * 128;
        float values[kStep / 2];
#pragma unroll
        for (int i = 0; i < kStep / 2; ++i) {
          values[i] = epilogue.value(sums, slab, step * kStep / 2 + i, out_.alpha);
        }
#pragma unroll
        for (int token = 0; token < kStep; token += 16) {
          std::uint32_t pairs[4];
#pragma unroll
          for (int j = 0; j < 4; ++j) {
            const int i = token / 2 + 2 * j;
            pairs[j] = narrow_pair(values[i], values[i + 1], out_.array.dtype);
          }
          ptx::store_transposed(write_at + half + token * 128, pairs);
        }
        ptx::sync_warpgroup(seat_.warpgroup);
#pragma unroll
        for (int token = 0; token < kStep; token += 16) {
          const uint4 bits = *reinterpret_cast<const uint4*>(read_at + half + token * 128);
          const int row = step * kStep + token;
          if (row < tokens_left_ && slab * kSlabRows < features_left_) {
            *reinterpret_cast<uint4*>(target + token * out_.array.row_stride + slab * kSlabRows) =
                bits;
          }
        }
      }
      target += kStep * out_.array.row_stride;
    }
  }

  /// Any type, strides and beta, in a rolled loop that keeps this rare case's code small.
  __device__ __forceinline__ void store_anything(const typename Tile::Sums& sums,
                                                 const Epilogue& epilogue) {
#pragma unroll 1
    for (int part = 0; part / kSlabs * kStep < min(region_.tokens, Tile::kTokens); ++part) {
#pragma unroll
      for (int known = 0; known < kSteps * kSlabs; ++known) {
        if (known != part) continue;
#pragma unroll
        for (int i = 0; i < kStep / 2; ++i) {
          staged(i / 4 * 8 + seat_.lane % 4 * 2 + i % 2, seat_.row() + i / 2 % 2 * 8) =
              epilogue.value(sums, known % kSlabs, known / kSlabs * kStep / 2 + i, out_.alpha);
        }
      }
      ptx::sync_warpgroup(seat_.warpgroup);
      drain(part / kSlabs * kStep, first_feature(part % kSlabs));
      ptx::sync_warpgroup(seat_.warpgroup);
    }
  }

  __device__ float& staged(int token, int feature) const {
    return reinterpret_cast<float*>(staging_)[token * kSlabRows + (feature ^ token % 8 * 4)];
  }

  __device__ __forceinline__ void drain(int first_token, int first_feature) {
    const core::MutableArray& array = out_.array;
    const int tokens = region_.tokens - first_token;
    const int features = region_.features - first_feature;
    const std::int64_t corner = array.offset(0, std::int64_t{region_.token} + first_token,
                                             std::int64_t{region_.feature} + first_feature);
    // Threads take four features each, and neighbouring threads follow the shorter stride.
    const bool along_features = llabs(array.col_stride) <= llabs(array.row_stride);
    const bool whole_vectors =
        array.dtype == DType::f32 && out_.beta == 0 && has_vector_rows(array, 4);
#pragma unroll 1
    for (int i = seat_.thread(); i < kStep * 16; i += kWarpgroupThreads) {
      const int step_token = along_features ? i / 16 : i % kStep;
      const int row = (along_features ? i % 16 : i / kStep) * 4;
      const int token = step_token + Tile::first_token_of(row);
      const int feature = Tile::feature_of(row);
      if (token >= tokens) continue;
      const float* values = &staged(step_token, row);
      std::int64_t offset = corner + array.offset(0, token, feature);
      if (whole_vectors && feature + 4 <= features) {
        *reinterpret_cast<float4*>(static_cast<float*>(array.data) + offset) =
            *reinterpret_cast<const float4*>(values);
        continue;
      }
#pragma unroll 1
      for (int j = 0; j < min(4, features - feature); ++j, offset += array.col_stride) {
        store_float(
            array, offset,
            out_.beta == 0 ? values[j] : fmaf(out_.beta, load_float(array, offset), values[j]));
      }
    }
  }

  Output out_;
  Region region_;
  std::byte* staging_;
  Seat seat_;
  bool is_usual_;
  int write_at_;  ///< In the staging area.
  int read_at_;
  int tokens_left_;  ///< From this thread's first.
  int features_left_;
  std::uint16_t* target_;
};

}  // namespace nybl::hopper
