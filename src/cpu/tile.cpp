#include "cpu/tile.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "cpu/rows.h"
#include "cpu/select.h"
#include "cpu/slabs.h"

namespace nybl::cpu {
namespace {

struct Range {
  std::int64_t begin = 0;
  std::int64_t end = 0;
};

/// Slabs are numbered through the gate's, then through those of `up`.
struct Summation {
  const Plan& plan;
  const Tile& tile;
  const Scratch& scratch;
  Range blocks;

  const core::Matrix& matrix_of(std::int64_t slab) const {
    return slab < tile.slabs ? tile.product->problem.w : tile.product->problem.up;
  }

  /// `chunk_of_x(block, count)` is made once for each chunk of K, and serves all `slabs`.
  template <class X, class ChunkOfX>
  void run(MultiplyBy<X>* multiply, int step, const ChunkOfX& chunk_of_x, Range slabs, float* sums,
           decltype(&Slabs::stored) read = &Slabs::stored) const {
    const Slabs first(matrix_of(0), tile.product->group);
    const Slabs last(matrix_of(slabs.end - 1), tile.product->group);
    std::fill_n(sums, (slabs.end - slabs.begin) * tile.slab_sums(), 0.F);
    for (std::int64_t block = blocks.begin; block < blocks.end; block += step) {
      const int count = static_cast<int>(std::min<std::int64_t>(step, blocks.end - block));
      const X x = chunk_of_x(block, count);
      for (std::int64_t slab = slabs.begin; slab < slabs.end; ++slab) {
        const SlabPlace place{tile.feature + slab % tile.slabs * kSlabFeatures, block, count};
        multiply(x, ((slab < tile.slabs ? first : last).*read)(place, scratch.panels),
                 scratch.widened, sums + (slab - slabs.begin) * tile.slab_sums());
      }
    }
  }

  /// Calls `read(run, row)` for each of the tile's rows of a chunk of x.
  template <class Read>
  void read_chunk(std::int64_t block, std::int64_t count, const Read& read) const {
    constexpr int kRowsAhead = 4;
    const core::Matrix& x = tile.product->problem.x;
    const Plane values = values_of(x, 0);
    const std::int64_t col = block * kBlockElements;
    const std::int64_t cols = std::min(count * kBlockElements, x.cols - col);
    for (int row = 0; row < tile.rows; ++row) {
      if (!has_scales(x.format)) prefetch(values, {0, tile.row + row + kRowsAhead, col, cols});
      read(Run{0, tile.row + row, col, cols}, row);
    }
  }

  void in_floats(Range slabs, float* sums, bool dequantizes = false) const {
    const auto chunk_of_x = [&](std::int64_t block, std::int64_t count) {
      auto* floats = static_cast<float*>(scratch.x);
      const std::int64_t stride = count * kBlockElements;
      read_chunk(block, count, [&](const Run& run, int row) {
        read_blocks(tile.product->problem.x, run, floats + row * stride);
      });
      return Rows<float>{floats, stride, tile.rows};
    };
    run(kernels().multiply_floats,
        dequantizes ? plan.cache_blocks : plan.fp32_chunk_blocks(tile.rows), chunk_of_x, slabs,
        sums, dequantizes ? &Slabs::dequantized : &Slabs::stored);
  }

  void in_integers(const IntegerBlock* integers, Range slabs, float* sums) const {
    const std::int64_t stride = block_count(tile.product->problem.k());
    const auto chunk_of_x = [&](std::int64_t block, int /*count*/) {
      return Rows<IntegerBlock>{integers + tile.row * stride + block, stride, tile.rows};
    };
    run(kernels().multiply_integers, plan.chunk_blocks(tile.rows), chunk_of_x, slabs, sums);
  }

  void in_bf16(const Workspace& workspace, Range slabs, float* sums) const {
    const core::GemmProblem& problem = tile.product->problem;
    const auto chunk_of_x = [&](std::int64_t block, int count) {
      if (plan.shares_terms) return workspace.terms.view(tile.row, tile.rows, block);
      const Bf16Rows own{static_cast<Bf16Block*>(scratch.x), tile.rows, plan.terms};
      read_chunk(block, count, [&](const Run& run, int row) {
        read_blocks(problem.x, run, problem.w.format, own, row);
      });
      return own.view(0, tile.rows, 0);
    };
    const int step = plan.chunk_blocks(tile.rows);
    if (!plan.sums_runs) return run(bf16_kernels().multiply, step, chunk_of_x, slabs, sums);
    const auto folded_chunk = [&](std::int64_t block, int count) {
      const FoldedPlanes folded =
          plan.folds ? workspace.folded.at(tile.row, block) : FoldedPlanes{};
      return FoldedRows{chunk_of_x(block, count), folded.lines, folded.units};
    };
    run(bf16_kernels().multiply_folded, step, folded_chunk, slabs, sums);
  }

  /// Applies the factors that the kernels leave out.
  void rescale(std::int64_t slab, float* sums) const {
    if (plan.arithmetic == Arithmetic::bf16) bf16_kernels().remove_gain(sums, tile.rows);
    if (!has_global_scale(matrix_of(slab).format)) return;
    const float scale = global_scale_of(matrix_of(slab), tile.product->group);
    for (std::int64_t i = 0; i < std::int64_t{tile.rows} * kSlabFeatures; ++i) sums[i] *= scale;
  }

  /// The float product knows where Inf and NaN belong. Finite sums stay, so that a row's bits do
  /// not depend on its neighbours.
  void repair(std::int64_t slab, float* sums) const {
    if (kernels().all_finite(sums, tile.rows)) return;
    in_floats({slab, slab + 1}, scratch.spare_sums, is_scaled(matrix_of(slab).format));
    for (std::int64_t i = 0; i < std::int64_t{tile.rows} * kSlabFeatures; ++i) {
      if (!std::isfinite(sums[i])) sums[i] = scratch.spare_sums[i];
    }
  }
};

void add_bias(const core::Array& bias, const Run& features, int rows, float* sums) {
  if (bias.data == nullptr) return;
  std::array<float, kSlabFeatures> values{};
  read_floats(bias, features, values.data());
  kernels().add_bias(values.data(), rows, sums);
}

void blend(const Product& product, const Run& run, float* values) {
  if (product.alpha != 1) {
    for (int i = 0; i < run.count; ++i) values[i] *= product.alpha;
  }
  if (product.beta == 0) return;
  const core::MutableArray& out = product.problem.out;
  std::array<float, kSlabFeatures> old;
  read_floats({out.data, out.dtype, 0, out.row_stride, out.col_stride}, run, old.data());
  for (int i = 0; i < run.count; ++i) values[i] += product.beta * old[i];
}

Run run_of(const Tile& tile, std::int64_t group, std::int64_t row, std::int64_t slab) {
  const std::int64_t feature = tile.feature + slab * kSlabFeatures;
  return {group, row, feature,
          std::min<std::int64_t>(kSlabFeatures, tile.product->problem.n() - feature)};
}

void write_tile(const Tile& tile, float* sums) {
  const Product& product = *tile.product;
  const core::MutableArray& out = product.problem.out;
  // Next to AMX, the general way would take a fifth of a large product's time.
  const bool plain = out.col_stride == 1 && product.alpha == 1 && product.beta == 0;
  const auto from_floats = kernels().from_floats;
  const int bytes = core::byte_size(out.dtype);
  for (std::int64_t row = 0; row < tile.rows; ++row) {
    for (int slab = 0; slab < tile.slabs; ++slab) {
      const Run run = run_of(tile, 0, tile.row + row, slab);
      float* values = sums + slab * tile.slab_sums() + row * kSlabFeatures;
      if (plain) {
        from_floats(values, static_cast<int>(run.count), out.dtype,
                    static_cast<std::byte*>(out.data) + out.offset(0, run.row, run.col) * bytes);
      } else {
        blend(product, run, values);
        write_floats(values, out, run);
      }
    }
  }
}

}  // namespace

void sum_tile(const Plan& plan, const Tile& tile, int split, const Workspace& workspace,
              const Scratch& scratch, float* sums) {
  const std::int64_t blocks = block_count(tile.product->problem.k());
  if (blocks == 0) {  // Empty weights may have no memory, even for a global scale.
    std::fill_n(sums, tile.sum_count(), 0.F);
    return;
  }
  const std::int64_t run = plan.sums_runs ? kFoldBlocks : 1;
  const auto start = [&](int part) {
    return std::min(blocks, core::ceil_div(blocks, run) * part / plan.split_k * run);
  };
  const Summation summation{plan, tile, scratch, {start(split), start(split + 1)}};
  const Range slabs{0, std::int64_t{tile.slabs} * plan.matrices};
  switch (plan.arithmetic) {
    case Arithmetic::fp32:
      summation.in_floats(slabs, sums);
      break;
    case Arithmetic::integer:
      summation.in_integers(workspace.integers, slabs, sums);
      break;
    case Arithmetic::bf16:
      summation.in_bf16(workspace, slabs, sums);
      break;
  }
  for (std::int64_t slab = 0; plan.mends && slab < slabs.end; ++slab) {
    summation.rescale(slab, sums + slab * tile.slab_sums());
    summation.repair(slab, sums + slab * tile.slab_sums());
  }
}

void finish_tile(const Tile& tile, float* sums) {
  const Product& product = *tile.product;
  const core::GemmProblem& problem = product.problem;
  const auto weigh = [&](const float* weights, float* slab) {
    if (weights != nullptr) kernels().scale_rows(weights + tile.row, tile.rows, slab);
  };
  for (int slab = 0; slab < tile.slabs; ++slab) {
    float* values = sums + slab * tile.slab_sums();
    float* up = problem.gated ? values + tile.slabs * tile.slab_sums() : nullptr;
    weigh(problem.x_weights, values);
    add_bias(problem.bias, run_of(tile, product.group, 0, slab), tile.rows, values);
    if (problem.gated) {
      weigh(problem.x_weights, up);
      add_bias(problem.up_bias, run_of(tile, product.group, 0, slab), tile.rows, up);
    }
    if (problem.activation) kernels().activate(*problem.activation, up, tile.rows, values);
    weigh(problem.out_weights, values);
  }
  write_tile(tile, sums);
}

}  // namespace nybl::cpu
