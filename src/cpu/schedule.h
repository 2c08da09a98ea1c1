// Numbers the tiles of a call, so that threads can take them from one counter.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/problem.h"
#include "cpu/tile.h"

namespace nybl::cpu {

/// The part of the output that one product writes.
struct Extent {
  std::int64_t first_row = 0;
  std::int64_t rows = 0;
  std::int64_t features = 0;
};

/// A `gemm` as one product for each group.
struct GroupProducts {
  const core::GemmProblem& problem;

  std::int64_t count() const { return problem.grouped ? problem.w.groups : 1; }

  std::int64_t end(std::int64_t group) const {
    if (!problem.grouped) return problem.m();
    if (group < 0) return 0;
    return static_cast<const std::int32_t*>(problem.ends.data)[problem.ends.offset(0, 0, group)];
  }

  Extent extent(std::int64_t group) const {
    const std::int64_t first_row = group == 0 ? 0 : end(group - 1);
    return {first_row, end(group) - first_row, problem.n()};
  }

  Product product(std::int64_t group) const { return {problem, group}; }
};

struct ListProducts {
  const core::ListProblems& list;

  std::int64_t count() const { return static_cast<std::int64_t>(list.entries.size()); }
  Extent extent(std::int64_t i) const { return {0, list.entries[i].m, list.entries[i].n}; }

  Product product(std::int64_t i) const {
    const DeviceListProblem& entry = list.entries[i];
    const auto matrix = [&](const void* data, std::int64_t rows, const std::int64_t* strides) {
      return core::Matrix{.format = core::format_of(list.in_dtype),
                          .rows = rows,
                          .cols = entry.k,
                          .values = {data, list.in_dtype, 0, strides[0], strides[1]}};
    };
    return {.problem = {.x = matrix(entry.x, entry.m, entry.x_strides),
                        .w = matrix(entry.w, entry.n, entry.w_strides),
                        .out = {entry.out, list.out_dtype, 0, entry.out_strides[0],
                                entry.out_strides[1]}},
            .alpha = entry.alpha,
            .beta = entry.beta};
  }
};

struct TileShape {
  int rows = 0;
  int features = 0;

  std::int64_t tiles_in(const Extent& extent) const {
    if (extent.rows == 0) return 0;  // Most experts at few tokens: spare them the divisions.
    return core::ceil_div(extent.rows, rows) * core::ceil_div(extent.features, features);
  }
};

/// Finds tiles by number. Numbers may not fall, so all of a thread's searches are one walk.
template <class Products>
class TileCursor {
 public:
  TileCursor(const Products& products, TileShape shape) : products_(products), shape_(shape) {}

  /// The result lasts until the next call.
  Tile at(std::int64_t number) {
    if (number >= end_) advance_to(number);
    // Rows are shared out evenly. Neighbours in number have the same weights, for the shared cache.
    const std::int64_t bands = core::ceil_div(extent_.rows, shape_.rows);
    const std::int64_t band = (number - begin_) % bands;
    const std::int64_t row = extent_.rows * band / bands;
    const std::int64_t feature = (number - begin_) / bands * shape_.features;
    const auto features = std::min<std::int64_t>(shape_.features, extent_.features - feature);
    return {.product = &product_,
            .row = extent_.first_row + row,
            .feature = feature,
            .rows = static_cast<int>(extent_.rows * (band + 1) / bands - row),
            .slabs = static_cast<int>(core::ceil_div(features, kSlabFeatures))};
  }

 private:
  void advance_to(std::int64_t number) {
    while (number >= end_) {
      extent_ = products_.extent(++index_);
      begin_ = end_;
      end_ += shape_.tiles_in(extent_);
    }
    product_ = products_.product(index_);
  }

  const Products& products_;
  TileShape shape_;
  std::int64_t index_ = -1;
  std::int64_t begin_ = 0;
  std::int64_t end_ = 0;
  Extent extent_{};
  Product product_{};
};

}  // namespace nybl::cpu
