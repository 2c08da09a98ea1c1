// From a warpgroup's registers to the output. Sums lie transposed, features down and tokens across,
// so they pass through shared memory, in parts of one slab and one step of tokens.
//
// A consumer issues in order, and between K loops nothing hides it. Every branch taken here also
// waits for its instructions, so the usual case is one straight run.
#pragma once

#include "hopper/epilogue/staging.cuh"

namespace nybl::hopper {

template <class Tile, class Epilogue>
class TileStore {
 public:
  TileStore() = default;

  /// Works out the usual case's addresses. Nothing is read or written yet.
  __device__ __forceinline__ TileStore(const Output& out, const TileBounds& bounds,
                                       ThreadCoord coord)
      : out_(out), bounds_(bounds), coord_(coord), writer_(coord) {
    if constexpr (!Tile::kStoresByTma) reader_ = Reader(out.array, bounds, coord);
  }

  /// Until TMA has read the tile before. A barrier must follow before the area is written.
  static __device__ __forceinline__ void wait_for_staging() {
    if constexpr (Tile::kStoresByTma) ptx::cp_async_bulk_wait_group_read<0>();
  }

  /// `then` follows the usual case's last store without TMA, with no branch between them.
  template <class Then>
  __device__ __forceinline__ void store(const typename Tile::Accumulators& acc, Epilogue& epilogue,
                                        const Work& work, std::byte* staging, int staging_bytes,
                                        Then then) {
    staging_ = staging;
    buffers_ = Tile::kStoresByTma ? static_cast<unsigned>(staging_bytes) / kBufferBytes : 2;
    if (__builtin_expect(out_.is_usual & ((bounds_.features & 7) == 0), 1)) {
      epilogue.with_quick_form([&](auto form) { store_in_batches(acc, epilogue, form, then); });
    } else {
      epilogue.prepare_any_form(work, coord_);
      store_rolled(acc, epilogue);
    }
  }

 private:
  using Reader = StagedRowReader<Tile>;
  static constexpr int kStep = Tile::kTokenStep;
  static constexpr int kSlabs = Epilogue::kOutputSlabs;
  static constexpr int kParts = Tile::kTokens / kStep * kSlabs;
  static constexpr int kBufferBytes = kStep * kStagedRowBytes;

  __device__ int first_feature(int slab) const {
    return Tile::first_feature(Tile::slab_of(coord_.warpgroup, slab));
  }

  /// Stages two parts at a time, and stores once the buffers are full.
  template <int kFirst = 0, class Form, class Then>
  __device__ __forceinline__ void store_in_batches(const typename Tile::Accumulators& acc,
                                                   const Epilogue& epilogue, const Form& form,
                                                   Then then) {
    constexpr int kCount = std::min(2, kParts - kFirst);
    constexpr int kNext = kFirst + kCount;
    std::uint32_t pairs[kCount][kStep / 4] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      // An activation takes long enough to be worth a branch.
      if (Tile::kMatrices == 2 && i > 0 && bounds_.tokens <= (kFirst + i) * kStep) break;
      float values[kStep / 2];
      form.values(epilogue.inputs(acc, (kFirst + i) % kSlabs, (kFirst + i) / kSlabs), out_.alpha,
                  values);
      narrow(values, Tile::kUsualOut, pairs[i]);
    }
    const int buffer = kFirst & (buffers_ - 1);
    if (buffer == 0) {
      wait_for_staging();
      ptx::bar_sync_warpgroup(coord_.warpgroup);  // Whoever used the staging area has left it.
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      writer_.write(pairs[i], staging_ + (buffer + i) * kBufferBytes);
    const bool is_last = kNext == kParts || bounds_.tokens <= kNext / kSlabs * kStep;
    if constexpr (Tile::kStoresByTma) {
      if (is_last || buffer + 2 == buffers_) store_by_tma<kNext>(kFirst - buffer);
    } else {
      ptx::bar_sync_warpgroup(coord_.warpgroup);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        reader_.store(staging_ + i * kBufferBytes, (kFirst + i) / kSlabs, (kFirst + i) % kSlabs,
                      {});
      }
      if (is_last) then();
    }
    if constexpr (kNext < kParts) {
      if (!is_last) store_in_batches<kNext>(acc, epilogue, form, then);
    }
  }

  /// Each warp sends every fourth part. `make_output_map` says how a box stops at a group's last
  /// row.
  template <int kEnd>
  __device__ __forceinline__ void store_by_tma(unsigned first) const {
    ptx::fence_proxy_async();
    ptx::bar_sync_warpgroup(coord_.warpgroup);
#pragma unroll
    for (int round = 0; round < kEnd; round += 4) {
      const unsigned part = first + round + coord_.warp;
      const int token = part / kSlabs * kStep;
      const int rows = min(bounds_.tokens - token, kStep);
      if (part < kEnd && rows > 0 && ptx::elect_sync()) {
        ptx::cp_async_bulk_tensor_store(out_.map,
                                        {bounds_.feature + first_feature(part % kSlabs),
                                         kStep - rows, bounds_.token + token + rows},
                                        staging_ + (round + coord_.warp) * kBufferBytes);
      }
    }
    __syncwarp();
    ptx::cp_async_bulk_commit_group();
  }

  /// How many rows further than its own place a token of the tile goes.
  __device__ std::int64_t row_shift(int token) const {
    const int row = bounds_.token + token;
    const bool moves = Tile::kMayScatter && out_.rows != nullptr && token < bounds_.tokens;
    return moves ? out_.rows[row] - row : 0;
  }

  /// Any epilogue, type, strides and beta, in a loop that keeps their code small.
  __device__ __forceinline__ void store_rolled(const typename Tile::Accumulators& acc,
                                               const Epilogue& epilogue) {
    if constexpr (Tile::kStoresByTma) reader_ = Reader(out_.array, bounds_, coord_);
    wait_for_staging();
    ptx::bar_sync_warpgroup(coord_.warpgroup);
    // The tallest tiles have registers for the loop only once a part has left.
    constexpr int kFirst = Tile::kLayout.accumulators > kMostSplitAccumulators ? 1 : 0;
    if (kFirst > 0) store_part(0, epilogue.inputs(acc, 0, 0), epilogue);
#pragma unroll 1
    for (int part = kFirst; part / kSlabs * kStep < min(bounds_.tokens, Tile::kTokens); ++part) {
      coord_ = coord_.afresh();
      auto inputs = epilogue.inputs(acc, kFirst % kSlabs, kFirst / kSlabs);
#pragma unroll
      for (int known = kFirst + 1; known < kParts; ++known) {
        if (known == part) inputs = epilogue.inputs(acc, known % kSlabs, known / kSlabs);
      }
      store_part(part, inputs, epilogue);
    }
  }

  __device__ __forceinline__ void store_part(int part, const typename Epilogue::Inputs& inputs,
                                             const Epilogue& epilogue) {
    float values[kStep / 2];
    epilogue.values(inputs, out_.alpha, values);
    const int slab = part % kSlabs;
    const int step = part / kSlabs;
    if (out_.array.dtype != DType::f32 && out_.beta == 0 && bounds_.features % 8 == 0 &&
        has_vector_rows(out_.array, 2)) {
      const int token = step * kStep + coord_.thread() / 8;
      const std::int64_t shifts[] = {row_shift(token), row_shift(token + 16)};
      std::byte* buffer = staging_ + part % 2 * kBufferBytes;  // So one barrier is enough.
      std::uint32_t pairs[kStep / 4];
      narrow(values, out_.array.dtype, pairs);
      writer_.write(pairs, buffer);
      ptx::bar_sync_warpgroup(coord_.warpgroup);
      return reader_.store(buffer, step, slab, shifts);
    }
#pragma unroll
    for (int i = 0; i < kStep / 2; ++i) {
      staged(token_of_sum(i, coord_.lane), coord_.row() + i / 2 % 2 * 8) = values[i];
    }
    ptx::bar_sync_warpgroup(coord_.warpgroup);
    drain(step * kStep, first_feature(slab));
    ptx::bar_sync_warpgroup(coord_.warpgroup);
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
  ThreadCoord coord_;
  StagedRowWriter writer_;
  Reader reader_;
  std::byte* staging_;
  int buffers_;  ///< 2, 4 or 8.
};

}  // namespace nybl::hopper
