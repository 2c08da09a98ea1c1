// One thread's part in packing and unpacking FP8, NVFP4 and INT4; see operands/scaled_layout.h.
#pragma once

#include "hopper/operands/fp8_decoder.cuh"
#include "hopper/operands/int4_decoder.cuh"
#include "hopper/operands/nvfp4_decoder.cuh"

namespace nybl::hopper {

/// Calls `use` with an object of the format's packing.
template <class Use>
void with_packing(core::Format format, Use use) {
  switch (format) {
    case core::Format::fp8:
      return use(Fp8Packing{});
    case core::Format::nvfp4:
      return use(Nvfp4Packing{});
    case core::Format::int4:
      return use(Int4Packing{});
    case core::Format::bf16:
    case core::Format::f16:
    case core::Format::f32:
    case core::Format::mxfp4:
      break;
  }
  core::unknown_case();
}

template <class Packing>
inline constexpr bool kMovesSigns = requires(const core::Matrix& w, core::Index at) {
  Packing::moved_signs(w, at);
};

template <class Visit>
__device__ __forceinline__ void for_each_pair(TileThread place, Visit visit) {
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int half = i / 8, row = i / 4 % 2, p = i % 4;
    visit(half, row, p, place.at(row, 32 * half + 8 * p + place.thread % 4 * 2));
  }
}

template <class Packing>
__device__ void pack_share(std::byte* tile, const core::Matrix& w, TileThread place) {
  std::uint32_t words[Packing::kCodeBits] = {};
  const auto code = [&](core::Index at) {
    return core::load_code(w.values, Packing::kCodeBits, clamped(w, at));
  };
  for_each_pair(place, [&](int half, int row, int p, core::Index at) {
    std::uint32_t sign = 0;
    if constexpr (kMovesSigns<Packing>) sign = Packing::moved_signs(w, at) & 0xF;
    Packing::put_pair(words, half, row, p, code(at) ^ sign,
                      code({at.group, at.row, at.col + 1}) ^ sign);
  });
#pragma unroll
  for (int i = 0; i < Packing::kCodeBits; i += 4) {
    reinterpret_cast<uint4*>(tile + i / 4 * kPackedCodeBytes)[place.thread] = {
        words[i], words[i + 1], words[i + 2], words[i + 3]};
  }
  Packing::put_scales(tile, w, place);
}

template <class Packing>
__device__ void unpack_share(const std::byte* tile, const core::Matrix& w, TileThread place,
                             const core::Destination& out) {
  std::uint32_t words[Packing::kCodeBits];
#pragma unroll
  for (int i = 0; i < Packing::kCodeBits; ++i) {
    words[i] = word_of(
        reinterpret_cast<const uint4*>(tile + i / 4 * kPackedCodeBytes)[place.thread], i % 4);
  }
  for_each_pair(place, [&](int half, int row, int p, core::Index at) {
    std::uint32_t pair = Packing::get_pair(words, half, row, p);
    if constexpr (kMovesSigns<Packing>) pair ^= Packing::moved_signs(tile, place, half, row, p);
    if (!is_inside(w, at)) return;
    if (Packing::kCodeBits == 4) at.col /= 2;
    core::element<std::uint8_t>(out.values, at) = pair;
    ++at.col;
    if (Packing::kCodeBits == 8 && is_inside(w, at)) {
      core::element<std::uint8_t>(out.values, at) = pair >> 8;
    }
  });
  Packing::get_scales(tile, w, place, out);
}

/// Whether the row has a NaN in the run that starts `at`. Decoders make an E4M3 NaN finite, so the
/// row's factor must carry it to the sums.
template <class Packing>
__device__ bool has_nan(const core::Matrix& w, core::Index at) {
  const float scale = core::BlockCodec(w, core::block_of(w.scaling, at)).scale();
  bool found = std::isnan(scale);
  for (int i = 0; Packing::kCodeBits == 8 && i < core::kScaledRun && at.col < w.cols; ++i) {
    found |= (core::load_code(w.values, 8, at) & core::E4M3::kNan) == core::E4M3::kNan;
    ++at.col;
  }
  return found;
}

/// Byte `index` of a matrix's kept scales, where `plain` is a `Matrix` or a `Destination`.
template <class Plain>
__device__ auto* kept_byte(const Plain& plain, const ScaledLayout& layout, std::int64_t group,
                           std::int64_t index) {
  const std::int64_t scale = index / layout.kept_bytes;
  const bool is_global = plain.global_scales.data != nullptr;
  const auto& array = is_global ? plain.global_scales : plain.scales;
  const std::int64_t offset =
      is_global ? array.offset(0, 0, group)
                : array.offset(group, scale / layout.kept_across, scale % layout.kept_across);
  return &core::element<std::byte>(array, {}) + offset * layout.kept_bytes +
         index % layout.kept_bytes;
}

}  // namespace nybl::hopper
