// From a warpgroup's registers to the output. Sums lie transposed, features down and tokens across,
// so they pass through shared memory, in parts of one slab and one step of tokens.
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
    if (__builtin_expect(is_usual_ & (out_.array.dtype == Tile::kUsualOut) &
                             epilogue.has_quick_form() & !scatters(),
                         1)) {
      epilogue.with_quick_form([&](auto form) { store_in_batches(acc, epilogue, form); });
    } else {
      store_rolled(acc, epilogue);
    }
  }

 private:
  static constexpr int kStep = Tile::kTokenStep;
  static constexpr int kSteps = Tile::kTokens / kStep;
  static constexpr int kSlabs = Epilogue::kOutputSlabs;
  static constexpr int kParts = kSteps * kSlabs;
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

  /// A consumer issues in order, so what each barrier and branch costs shows in full. It stages as
  /// many parts as there are buffers, and only then stores them.
  template <int kPair = 0, class Form>
  __device__ __forceinline__ void store_in_batches(const typename Tile::Accumulators& acc,
                                                   const Epilogue& epilogue, const Form& form) {
    constexpr int kNext = std::min(kPair + 2, kParts);
    const int parts = core::ceil_div(min(bounds_.tokens, Tile::kTokens), kStep) * kSlabs;
    const int buffer = kPair & (buffers_ - 1);
    if (buffer == 0) {
      wait_for_staging();
      ptx::bar_sync_warpgroup(coord_.warpgroup);  // Whoever used the staging area has left it.
    }
#pragma unroll
    for (int part = kPair; part < kNext; ++part) {
      float values[kStep / 2];
      form.values(epilogue.inputs(acc, part % kSlabs, part / kSlabs), out_.alpha, values);
      stage_16_bit_rows(values, Tile::kUsualOut, staging_ + (buffer + part - kPair) * kBufferBytes);
    }
    const bool is_last = kNext == kParts || kNext >= parts;
    if (is_last || buffer + 2 == buffers_) store_batch(kPair - buffer, min(kNext, parts));
    if constexpr (kNext < kParts) {
      if (!is_last) store_in_batches<kNext>(acc, epilogue, form);
    }
  }

  __device__ __forceinline__ void store_batch(int first, int last) const {
    const bool has_map = Tile::kMayStoreByTma && out_.map != nullptr;
    if (has_map) ptx::fence_proxy_async();
    ptx::bar_sync_warpgroup(coord_.warpgroup);
    const auto buffer = [&](int part) { return staging_ + (part - first) * kBufferBytes; };
    if constexpr (kParts <= 2 && !Tile::kMayStoreByTma) {
#pragma unroll
      for (int part = 0; part < kParts; ++part) store_16_bit_rows(buffer(part), part, {});
      return;
    }
    // TMA cannot stop at a group's last row.
    const int whole = has_map ? min(bounds_.tokens / kStep * kSlabs, last) : 0;
#pragma unroll 1
    for (int part = first + coord_.warp; part < whole; part += 4) {
      if (first_feature(part % kSlabs) < bounds_.features && ptx::elect_sync()) {
        ptx::cp_async_bulk_tensor_store(out_.map,
                                        {bounds_.feature + first_feature(part % kSlabs),
                                         bounds_.token + part / kSlabs * kStep, 0},
                                        buffer(part));
        ptx::cp_async_bulk_commit_group();
      }
      __syncwarp();
    }
#pragma unroll 1
    for (int part = max(first, whole); part < last; ++part)
      store_16_bit_rows(buffer(part), part, {});
  }

  /// Any epilogue, type, strides and beta, in a loop that keeps their code small.
  __device__ __forceinline__ void store_rolled(const typename Tile::Accumulators& acc,
                                               const Epilogue& epilogue) {
    wait_for_staging();
    ptx::bar_sync_warpgroup(coord_.warpgroup);
#pragma unroll 1
    for (int part = 0; part / kSlabs * kStep < min(bounds_.tokens, Tile::kTokens); ++part) {
      auto inputs = epilogue.inputs(acc, 0, 0);
#pragma unroll
      for (int known = 1; known < kParts; ++known) {
        if (known == part) inputs = epilogue.inputs(acc, known % kSlabs, known / kSlabs);
      }
      float values[kStep / 2];
      epilogue.values(inputs, out_.alpha, values);
      const int slab = part % kSlabs;
      const int step = part / kSlabs;
      if (is_usual_) {
        const int token = step * kStep + coord_.thread() / 8;
        const std::int64_t shifts[] = {row_shift(token), row_shift(token + 16)};
        std::byte* buffer = staging_ + part % 2 * kBufferBytes;  // So one barrier is enough.
        stage_16_bit_rows(values, out_.array.dtype, buffer);
        ptx::bar_sync_warpgroup(coord_.warpgroup);
        store_16_bit_rows(buffer, part, shifts);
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

  /// A token's 64 features are one swizzled line, as TMA wants it.
  __device__ __forceinline__ void stage_16_bit_rows(const float (&values)[kStep / 2], DType dtype,
                                                    std::byte* buffer) const {
#pragma unroll
    for (int token = 0; token < kStep; token += 16) {
      std::uint32_t pairs[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int i = token / 2 + 2 * j;
        pairs[j] = narrow_pair(values[i], values[i + 1], dtype);
      }
      ptx::stmatrix_trans(buffer + write_at_ + token * 128, pairs);
    }
  }

  __device__ __forceinline__ void store_16_bit_rows(const std::byte* buffer, unsigned part,
                                                    const std::int64_t (&row_shifts)[2]) const {
    const int feature = part % kSlabs * kSlabRows;
#pragma unroll
    for (int i = 0; i < kStep / 16; ++i) {
      const int token = part / kSlabs * kStep + 16 * i;
      const uint4 bits = *reinterpret_cast<const uint4*>(buffer + read_at_ + 16 * i * 128);
      if (token < tokens_left_ && feature < features_left_) {
        *reinterpret_cast<uint4*>(target_ + (token + row_shifts[i]) * out_.array.row_stride +
                                  feature) = bits;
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
      std::int64_t offset =
          corner + array.offset(0, token + row_shift(first_token + token), feature);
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
  int buffers_;  ///< 2, 4 or 8.
  ThreadCoord coord_;
  bool is_usual_;
  int write_at_;  ///< In the staging area.
  int read_at_;
  int tokens_left_;  ///< From this thread's first.
  int features_left_;
  std::uint16_t* target_;
};

}  // namespace nybl::hopper
