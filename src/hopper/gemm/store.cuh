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
  __device__ TileStore(const Epilogue& epilogue, const Output& out, const Region& region,
                       std::byte* staging, Seat seat)
      : epilogue_(epilogue), out_(out), region_(region), staging_(staging), seat_(seat) {}

  __device__ __forceinline__ void store(const typename Tile::Sums& sums) {
    ptx::sync_warpgroup(seat_.warpgroup);  // The last tile has left the staging area.
    if (out_.array.dtype != DType::f32 && out_.beta == 0 && region_.features % 8 == 0 &&
        has_vector_rows(out_.array, 2)) [[likely]] {
      epilogue_.at_its_cheapest([&](const auto& epilogue) { store_16_bit_rows(sums, epilogue); });
    } else {
      store_anything(sums);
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
    const int write_token = seat_.lane / 16 * 8 + seat_.lane % 8;
    const int write_unit = seat_.warp * 2 + seat_.lane / 8 % 2;
    const int read_token = seat_.thread() / 8;
    const int read_unit = seat_.thread() % 8;
    std::byte* write_at = staging_ + write_token * 128 + (write_unit ^ write_token % 8) * 16;
    const std::byte* read_at = staging_ + read_token * 128 + (read_unit ^ read_token % 8) * 16;
    const int feature = first_feature(0) + Tile::feature_of(read_unit * 8);
    const int first_token = read_token + Tile::first_token_of(read_unit * 8);
    auto* target = static_cast<std::uint16_t*>(out_.array.data) +
                   (std::int64_t{region_.token} + first_token) * out_.array.row_stride +
                   region_.feature + feature;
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
          if (row + first_token < region_.tokens && feature + slab * kSlabRows < region_.features) {
            *reinterpret_cast<uint4*>(target + token * out_.array.row_stride + slab * kSlabRows) =
                bits;
          }
        }
      }
      target += kStep * out_.array.row_stride;
    }
  }

  /// Any type, strides and beta, in a rolled loop that keeps this rare case's code small.
  __device__ __forceinline__ void store_anything(const typename Tile::Sums& sums) {
#pragma unroll 1
    for (int part = 0; part / kSlabs * kStep < min(region_.tokens, Tile::kTokens); ++part) {
#pragma unroll
      for (int known = 0; known < kSteps * kSlabs; ++known) {
        if (known != part) continue;
#pragma unroll
        for (int i = 0; i < kStep / 2; ++i) {
          staged(i / 4 * 8 + seat_.lane % 4 * 2 + i % 2, seat_.row() + i / 2 % 2 * 8) =
              epilogue_.value(sums, known % kSlabs, known / kSlabs * kStep / 2 + i, out_.alpha);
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

  const Epilogue& epilogue_;
  Output out_;
  Region region_;
  std::byte* staging_;
  Seat seat_;
};

}  // namespace nybl::hopper
