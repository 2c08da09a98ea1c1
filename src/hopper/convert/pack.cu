// Changes of layout that keep every value.
#include "hopper/convert/blocks.cuh"
#include "hopper/convert/convert.h"
#include "hopper/operands/scaled_layout.h"

namespace nybl::hopper {
namespace {

struct PackParams {
  Sweep sweep;  ///< A row for each quad of threads, and a column for each packed tile.
  core::Matrix w;
  std::byte* packed_tiles;
  GroupsInUse groups;
  TierGate gate;
};

/// A cell in the first column clears its share of what follows its group's tiles.
__device__ void clear_spans(const PackParams& params, BlockIndex cell) {
  const PackedGrid grid(params.w.rows, params.w.cols);
  std::byte* group = params.packed_tiles + grid.offset(cell.group, 0, 0);
  reinterpret_cast<float2*>(group + grid.factors())[cell.row] = {};
  reinterpret_cast<int*>(group + grid.spans())[cell.row] = 0;
  if (cell.row < 32) reinterpret_cast<int*>(group + grid.widest_span())[cell.row] = 0;
}

__global__ void __launch_bounds__(kSweepThreads) pack_kernel(const PackParams params) {
  ptx::begin_small_kernel(params);
  if (!params.gate.is_open()) return;
  params.sweep.for_each([&](BlockIndex cell) {
    if (!params.groups.contains(cell.group)) return;
    const BlockIndex first{cell.group, (cell.row >> 3) * 16 + (cell.row & 7), cell.block * 2};
    std::uint32_t words[4][4] = {};
    std::uint32_t scales = 0;
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const BlockIndex at{first.group, first.row + word % 2 * 8, first.block + word / 2};
      if (at.row >= params.w.rows || at.block >= blocks_in_row(params.w)) continue;
      scales |= static_cast<std::uint32_t>(load_scale(params.w, at)) << 8 * word;
      const Codes codes = load_codes(params.w, at);
#pragma unroll
      for (int i = 0; i < core::kBlockBytes; ++i) {
        words[i % 4][word] |= deposit_pair(pair_of_byte(codes.byte(i)), i / 4);
      }
    }
    const PackedPlace place(params.w, first);
    if (cell.block == 0) clear_spans(params, cell);
    *reinterpret_cast<std::uint32_t*>(params.packed_tiles + place.scale()) = scales;
#pragma unroll
    for (int thread = 0; thread < 4; ++thread) {
      const std::uint32_t* own = words[thread];
      reinterpret_cast<uint4*>(params.packed_tiles + place.codes())[thread] = {own[0], own[1],
                                                                               own[2], own[3]};
    }
  });
}

struct UnpackParams {
  Sweep sweep;
  core::Matrix packed;
  core::Destination out;
};

__global__ void __launch_bounds__(kSweepThreads) unpack_kernel(const UnpackParams params) {
  ptx::begin_small_kernel(params);
  params.sweep.for_each([&](BlockIndex at) {
    store_block(params.out, params.packed.cols, at, load_codes(params.packed, at),
                load_scale(params.packed, at));
  });
}

struct CopyParams {
  Sweep sweep;  ///< A cell is 8 elements.
  core::Matrix from;
  core::MutableArray to;
  TierGate gate;
};

/// Moves bits, not values, so that even a NaN's payload survives.
__global__ void __launch_bounds__(kSweepThreads) copy_kernel(const CopyParams params) {
  ptx::begin_small_kernel(params);
  const core::Array& from = params.from.values;
  params.sweep.for_each([&](BlockIndex at) {
    const std::int64_t col = at.block * 8;
    const std::int64_t count = params.from.cols - col;
    const uint4 bits = load_eight_bits(from, from.offset(at.group, at.row, col), count);
    auto* target =
        static_cast<std::uint16_t*>(params.to.data) + params.to.offset(at.group, at.row, col);
    if (count >= 8 && has_vector_rows(params.to, 2)) {
      *reinterpret_cast<uint4*>(target) = bits;
      return;
    }
    const std::uint32_t pairs[] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (i < count) target[i * params.to.col_stride] = pairs[i / 2] >> i % 2 * 16;
    }
  });
}

__global__ void __launch_bounds__(kSweepThreads) split_kernel(const CopyParams params) {
  ptx::begin_small_kernel(params);
  if (!params.gate.is_open()) return;
  const core::Array& from = params.from.values;
  params.sweep.for_each([&](BlockIndex at) {
    const std::int64_t col = at.block * 8;
    const std::int64_t count = params.from.cols - col;
    float values[8];
    load_eight(from, from.offset(0, at.row, col), count, values);
    store_bf16_terms(params.to, at.row, col, count, values);
  });
}

void launch_copy(const char* name, void (*kernel)(CopyParams), const core::Matrix& from,
                 const core::MutableArray& to, TierGate gate, const Launcher& launcher) {
  const Sweep sweep(from.groups, from.rows, core::ceil_div(from.cols, 8));
  launcher.launch_fallback(name, gate, kernel, sweep.tasks, kSweepThreads, {sweep, from, to, gate});
}

}  // namespace

core::Array packed_array(const core::Matrix& w, const void* storage) {
  switch (w.format) {
    case core::Format::bf16:
    case core::Format::f16: {
      const std::int64_t row = core::round_up(w.cols, 64);
      return {storage, w.values.dtype, w.rows * row, row, 1};
    }
    case core::Format::mxfp4: {
      const PackedGrid grid(w.rows, w.cols);
      return {storage, DType::u8, grid.offset(1, 0, 0), grid.offset(0, 1, 0), 1};
    }
    case core::Format::fp8:
    case core::Format::nvfp4:
    case core::Format::int4: {
      const ScaledLayout layout(w);
      return {storage, DType::u8, layout.bytes(), layout.tile(1, 0), 1};
    }
    case core::Format::f32:
      break;
  }
  core::unknown_case();
}

Spans packed_spans(const core::Matrix& w, const void* storage) {
  const PackedGrid grid(w.rows, w.cols);
  auto* const bytes = static_cast<std::byte*>(const_cast<void*>(storage));
  return {reinterpret_cast<float*>(bytes + grid.factors()),       grid.bytes() / 4,
          reinterpret_cast<int*>(bytes + grid.widest_span()),     grid.bytes() / 4,
          reinterpret_cast<std::uint16_t*>(bytes + grid.spans()), grid.bytes() / 2};
}

std::size_t packed_size(const core::Matrix& w) {
  const core::Array array = packed_array(w, nullptr);
  return w.groups * array.group_stride * core::byte_size(array.dtype);
}

void pack(const core::Matrix& w, void* storage, GroupsInUse groups, TierGate gate,
          const Launcher& launcher) {
  switch (w.format) {
    case core::Format::bf16:
    case core::Format::f16: {
      const core::Array rows = packed_array(w, storage);
      return launch_copy("pack", copy_kernel, w,
                         {storage, rows.dtype, rows.group_stride, rows.row_stride, 1}, {},
                         launcher);
    }
    case core::Format::mxfp4: {
      const PackedGrid grid(w.rows, w.cols);
      const Sweep sweep(w.groups, grid.down * kPackedSide / 2, grid.across);
      return launcher.launch_fallback("pack", gate, pack_kernel, sweep.tasks, kSweepThreads,
                                      {sweep, w, static_cast<std::byte*>(storage), groups, gate});
    }
    case core::Format::fp8:
    case core::Format::nvfp4:
    case core::Format::int4:
      return pack_scaled(w, storage, groups, launcher);
    case core::Format::f32:
      break;
  }
  core::unknown_case();
}

void unpack(const core::Matrix& packed, const core::Destination& out, const Launcher& launcher) {
  switch (packed.format) {
    case core::Format::bf16:
    case core::Format::f16: {
      core::Matrix rows = packed;
      rows.values = packed_array(packed, packed.values.data);
      return launch_copy("unpack", copy_kernel, rows, out.values, {}, launcher);
    }
    case core::Format::mxfp4: {
      const Sweep sweep = sweep_blocks(packed);
      return launcher.launch_tasks("unpack", unpack_kernel, sweep.tasks, kSweepThreads,
                                   {sweep, packed, out});
    }
    case core::Format::fp8:
    case core::Format::nvfp4:
    case core::Format::int4:
      return unpack_scaled(packed, out, launcher);
    case core::Format::f32:
      break;
  }
  core::unknown_case();
}

void split_into_bf16(const core::Matrix& x, std::int64_t first_row, const core::MutableArray& terms,
                     TierGate gate, const Launcher& launcher) {
  if (core::row_of(x.format).is_scaled) return split_scaled(x, first_row, terms, launcher);
  core::Matrix rows = x;
  rows.values.data = &core::element<std::uint16_t>(x.values, {0, first_row, 0});
  launch_copy("split_f16", split_kernel, rows, terms, gate, launcher);
}

}  // namespace nybl::hopper
