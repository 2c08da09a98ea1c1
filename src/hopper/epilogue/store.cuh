// From a warpgroup's registers to the output. Sums lie transposed, features down and tokens across,
// so they pass through shared memory, one slab and one step of tokens at a time.
#pragma once

#include "hopper/mainloop/work.cuh"
#include "hopper/ptx/copy.cuh"
#include "hopper/ptx/element.cuh"

namespace nybl::hopper {

template <class Tile, class Epilogue>
class TileStore {
 public:
  TileStore() = default;

  /// Works out the usual case's addresses. Nothing is read or written yet.
  __device__ __forceinline__ TileStore(const Output& out, const TileBounds& bounds,
                                       ThreadCoord coord)
      : out_(out), bounds_(bounds), coord_(coord) {
    const int write_token = coord.lane / 16 * 8 + coord.lane % 8;
    const int write_unit = coord.warp * 2 + coord.lane / 8 % 2;
    const int read_token = coord.thread() / 8;
    const int read_unit = coord.thread() % 8;
    write_at_ = write_token * 128 + (write_unit ^ write_token % 8) * 16;
    read_at_ = read_token * 128 + (read_unit ^ read_token % 8) * 16;
    const int feature = first_feature(0) + Tile::feature_of(read_unit * 8);
    const int token = read_token + Tile::first_token_of(0, read_unit * 8);
    tokens_left_ = bounds.tokens - token;
    features_left_ = bounds.features - feature;
    target_ = static_cast<std::uint16_t*>(out.array.data) +
              (std::int64_t{bounds.token} + token) * out.array.row_stride + bounds.feature +
              feature;
    is_usual_ = out.array.dtype != DType::f32 && out.beta == 0 && bounds.features % 8 == 0 &&
                has_vector_rows(out.array, 2);
  }

  /// Until TMA has read the tile before. A barrier must follow before the area is written.
  static __device__ __forceinline__ void wait_for_staging() {
    if constexpr (Tile::kMayStoreByTma) ptx::cp_async_bulk_wait_group_read<0>();
  }

  __device__ __forceinline__ void store(const typename Tile::Accumulators& acc,
                                        const Epilogue& epilogue, std::byte* staging,
                                        int staging_bytes) {
    staging_ = staging;
    buffers_ = Tile::kMayStoreByTma ? staging_bytes / kBufferBytes : 2;
    ptx::bar_sync_warpgroup(coord_.warpgroup);  // Whoever used the staging area has left it.
    if (__builtin_expect(is_usual_ & epilogue.has_quick_form() & !scatters(), 1)) {
      epilogue.with_quick_form([&](auto form) { store_unrolled(acc, epilogue, form); });
    } else {
      store_rolled(acc, epilogue);
    }
  }

 private:
  static constexpr int kStep = Tile::kTokenStep;
  static constexpr int kSteps = Tile::kTokens / kStep;
  static constexpr int kSlabs = Epilogue::kOutputSlabs;
  static constexpr int kBufferBytes = kStep * 128;

  __device__ bool scatters() const { return Tile::kMayScatter && out_.rows != nullptr; }

  /// How many rows further than its own place a token of the tile goes.
  __device__ std::int64_t row_shift(int token) const {
    const int row = bounds_.token + token;
    return scatters() && token < bounds_.tokens ? out_.rows[row] - row : 0;
  }

  __device__ int first_feature(int slab) const {
    return Tile::first_feature(Tile::slab_of(coord_.warpgroup, slab));
  }

  template <class Form>
  __device__ __forceinline__ void store_unrolled(const typename Tile::Accumulators& acc,
                                                 const Epilogue& epilogue, const Form& form) {
    std::uint16_t* target = target_;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step * kStep >= bounds_.tokens) break;
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        float values[kStep / 2];
        form.values(epilogue.inputs(acc, slab, step), out_.alpha, values);
        const std::byte* buffer = stage_16_bit_rows(values, step * kSlabs + slab);
        if (!store_by_tma(buffer, slab, step)) store_16_bit_rows(buffer, slab, step, target, {});
      }
      target += kStep * out_.array.row_stride;
    }
  }

  /// Any epilogue, type, strides and beta, in a loop that keeps their code small.
  __device__ __forceinline__ void store_rolled(const typename Tile::Accumulators& acc,
                                               const Epilogue& epilogue) {
#pragma unroll 1
    for (int part = 0; part / kSlabs * kStep < min(bounds_.tokens, Tile::kTokens); ++part) {
      auto inputs = epilogue.inputs(acc, 0, 0);
#pragma unroll
      for (int known = 1; known < kSteps * kSlabs; ++known) {
        if (known == part) inputs = epilogue.inputs(acc, known % kSlabs, known / kSlabs);
      }
      float values[kStep / 2];
      epilogue.values(inputs, out_.alpha, values);
      const int slab = part % kSlabs;
      const int step = part / kSlabs;
      if ((Tile::kServesLayers || Tile::kMayScatter) && is_usual_) {
        const int token = step * kStep + coord_.thread() / 8;
        const std::int64_t shifts[] = {row_shift(token), row_shift(token + 16)};
        const std::byte* buffer = stage_16_bit_rows(values, part);
        ptx::bar_sync_warpgroup(coord_.warpgroup);
        store_16_bit_rows(buffer, slab, step, target_ + step * kStep * out_.array.row_stride,
                          shifts);
        continue;
      }
#pragma unroll
      for (int i = 0; i < kStep / 2; ++i) {
        staged(i / 4 * 8 + coord_.lane % 4 * 2 + i % 2, coord_.row() + i / 2 % 2 * 8) = values[i];
      }
      ptx::bar_sync_warpgroup(coord_.warpgroup);
      drain(step * kStep, first_feature(slab));
      ptx::bar_sync_warpgroup(coord_.warpgroup);
    }
  }

  /// The usual case. A token's 64 features are one swizzled line, and the buffers of the staging
  /// area take turns, so that one barrier for each part is enough.
  __device__ __forceinline__ const std::byte* stage_16_bit_rows(const float (&values)[kStep / 2],
                                                                int part) {
    std::byte* buffer = staging_ + (part & (buffers_ - 1)) * kBufferBytes;
#pragma unroll
    for (int token = 0; token < kStep; token += 16) {
      std::uint32_t pairs[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int i = token / 2 + 2 * j;
        pairs[j] = narrow_pair(values[i], values[i + 1], out_.array.dtype);
      }
      ptx::stmatrix_trans(buffer + write_at_ + token * 128, pairs);
    }
    return buffer;
  }

  /// Has that barrier, and gives whether TMA took the part. It cannot stop at a group's last row.
  __device__ __forceinline__ bool store_by_tma(const std::byte* buffer, int slab, int step) const {
    if (!Tile::kMayStoreByTma || out_.map == nullptr) {
      ptx::bar_sync_warpgroup(coord_.warpgroup);
      return false;
    }
    ptx::fence_proxy_async();
    // The next part's buffer must be free.
    if (buffers_ == 2) ptx::cp_async_bulk_wait_group_read<0>();
    if (buffers_ == 4) ptx::cp_async_bulk_wait_group_read<2>();
    ptx::bar_sync_warpgroup(coord_.warpgroup);
    const bool is_whole = (step + 1) * kStep <= bounds_.tokens;
    if (coord_.warp == 0 && ptx::elect_sync()) {
      if (is_whole && first_feature(slab) < bounds_.features) {
        ptx::cp_async_bulk_tensor_store(
            out_.map, {bounds_.feature + first_feature(slab), bounds_.token + step * kStep, 0},
            buffer);
      }
      ptx::cp_async_bulk_commit_group();
    }
    __syncwarp();
    return is_whole;
  }

  __device__ __forceinline__ void store_16_bit_rows(const std::byte* buffer, int slab, int step,
                                                    std::uint16_t* target,
                                                    const std::int64_t (&row_shifts)[2]) const {
#pragma unroll
    for (int token = 0; token < kStep; token += 16) {
      const uint4 bits = *reinterpret_cast<const uint4*>(buffer + read_at_ + token * 128);
      if (step * kStep + token < tokens_left_ && slab * kSlabRows < features_left_) {
        *reinterpret_cast<uint4*>(target +
                                  (token + row_shifts[token / 16]) * out_.array.row_stride +
                                  slab * kSlabRows) = bits;
      }
    }
  }

  __device__ float& staged(int token, int feature) const {
    return reinterpret_cast<float*>(staging_)[token * kSlabRows + (feature ^ token % 8 * 4)];
  }

  __device__ __forceinline__ void drain(int first_token, int first_feature) {
    const core::MutableArray& array = out_.array;
    const int tokens = bounds_.tokens - first_token;
    const int features = bounds_.features - first_feature;
    const std::int64_t corner = array.offset(0, std::int64_t{bounds_.token} + first_token,
                                             std::int64_t{bounds_.feature} + first_feature);
    // Threads take four features each, and neighbouring threads follow the shorter stride.
    const bool along_features = llabs(array.col_stride) <= llabs(array.row_stride);
    const bool whole_vectors =
        array.dtype == DType::f32 && out_.beta == 0 && has_vector_rows(array, 4);
#pragma unroll 1
    for (int i = coord_.thread(); i < kStep * 16; i += kWarpgroupThreads) {
      const int step_token = along_features ? i / 16 : i % kStep;
      const int row = (along_features ? i % 16 : i / kStep) * 4;
      const int token = step_token + Tile::first_token_of(0, row);
      const int feature = Tile::feature_of(row);
      if (token >= tokens) continue;
      const float* values = &staged(step_token, row);
      std::int64_t offset = corner + array.offset(0, token + row_shift(first_token + token), feature);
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
  TileBounds bounds_;
  std::byte* staging_;
  int buffers_;  ///< 2, 4, or one for each part.
  ThreadCoord coord_;
  bool is_usual_;
  int write_at_;  ///< In the staging area.
  int read_at_;
  int tokens_left_;  ///< From this thread's first.
  int features_left_;
  std::uint16_t* target_;
};

}  // namespace nybl::hopper
