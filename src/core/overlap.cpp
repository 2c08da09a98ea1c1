#include "core/overlap.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "core/arithmetic.h"

namespace nybl::core {
namespace {

std::uint64_t magnitude(std::int64_t stride) {
  const auto bits = static_cast<std::uint64_t>(stride);
  return stride < 0 ? -bits : bits;
}

/// The bytes that a region covers when memory is folded into rows of `pitch` bytes.
std::uint64_t width(const Region& region, std::uint64_t pitch) {
  std::uint64_t bytes = region.end - region.begin;
  for (const Region::Axis& axis : region.axes) {
    if (axis.step % pitch == 0) bytes -= axis.reach;
  }
  return bytes;
}

/// Slices of one tensor interleave, but lie side by side in rows of one of their own strides.
bool may_share_bytes(const Region& a, const Region& b) {
  if (a.end <= b.begin || b.end <= a.begin) return false;
  if (b.begin < a.begin) return may_share_bytes(b, a);
  for (const Region* region : {&a, &b}) {
    for (const Region::Axis& axis : region->axes) {
      if (axis.reach == 0) continue;
      const std::uint64_t column = (b.begin - a.begin) % axis.step;
      if (width(a, axis.step) <= column && width(b, axis.step) <= axis.step - column) return false;
    }
  }
  return true;
}

std::optional<Overlap> compare_all_pairs(std::span<const Region> regions) {
  for (const Region& output : regions) {
    if (!output.written) continue;
    for (const Region& other : regions) {
      if (&other != &output && may_share_bytes(output, other)) {
        return Overlap{output.name, other.name};
      }
    }
  }
  return std::nullopt;
}

/// For regions whose address ranges chain together: folds them by an output's largest stride, and
/// compares only those whose columns then meet.
std::optional<Overlap> sweep_columns(std::span<const Region> chain) {
  const auto output = std::ranges::find_if(chain, &Region::written);
  if (output == chain.end() || chain.size() == 1) return std::nullopt;
  std::uint64_t pitch = 1;
  for (const Region::Axis& axis : output->axes) pitch = std::max(pitch, axis.step);

  struct Columns {
    std::uint64_t begin;
    std::uint64_t end;
    const Region* region;
  };
  std::vector<Columns> folded;
  for (const Region& region : chain) {
    const std::uint64_t begin = (region.begin - chain.front().begin) % pitch;
    const std::uint64_t end = begin + width(region, pitch);
    folded.push_back(end <= pitch ? Columns{begin, end, &region} : Columns{0, pitch, &region});
  }
  std::ranges::sort(folded, {}, &Columns::begin);

  for (auto left = folded.begin(); left != folded.end(); ++left) {
    for (auto right = left + 1; right != folded.end() && right->begin < left->end; ++right) {
      const Region& a = *left->region;
      const Region& b = *right->region;
      if ((a.written || b.written) && may_share_bytes(a, b)) {
        return a.written ? Overlap{a.name, b.name} : Overlap{b.name, a.name};
      }
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<Region> region_of(const Tensor& tensor) {
  const auto element = static_cast<std::uint64_t>(byte_size(tensor.dtype));
  Region region;
  region.begin = reinterpret_cast<std::uintptr_t>(tensor.data);
  bool overflow = __builtin_add_overflow(region.begin, element, &region.end);
  for (int dim = 0; dim < tensor.rank; ++dim) {
    if (tensor.shape[dim] == 1) continue;
    Region::Axis& axis = region.axes[dim];
    overflow |= __builtin_mul_overflow(magnitude(tensor.strides[dim]), element, &axis.step);
    overflow |= __builtin_mul_overflow(axis.step, tensor.shape[dim] - 1, &axis.reach);
    overflow |= tensor.strides[dim] < 0
                    ? __builtin_sub_overflow(region.begin, axis.reach, &region.begin)
                    : __builtin_add_overflow(region.end, axis.reach, &region.end);
  }
  // Back ends compute byte offsets as signed numbers.
  if (overflow || !std::in_range<std::int64_t>(region.end - region.begin)) return std::nullopt;
  return region;
}

bool overlaps_itself(const Tensor& tensor) {
  // Each stride must step over all that the smaller ones cover.
  for (int dim = 0; dim < tensor.rank; ++dim) {
    if (tensor.shape[dim] == 1) continue;
    const std::uint64_t step = magnitude(tensor.strides[dim]);
    std::uint64_t covered = 0;
    for (int other = 0; other < tensor.rank; ++other) {
      const std::uint64_t inner = magnitude(tensor.strides[other]);
      if (other != dim && inner <= step) covered += inner * (tensor.shape[other] - 1);
    }
    if (step <= covered) return true;
  }
  return false;
}

std::optional<Overlap> find_overlap(std::span<Region> regions) {
  constexpr std::size_t kFewRegions = 32;
  if (regions.size() <= kFewRegions) return compare_all_pairs(regions);
  std::ranges::sort(regions, {}, &Region::begin);
  while (!regions.empty()) {
    std::size_t count = 1;
    for (std::uint64_t end = regions[0].end; count < regions.size() && regions[count].begin < end;
         ++count) {
      end = std::max(end, regions[count].end);
    }
    if (auto overlap = sweep_columns(regions.first(count))) return overlap;
    regions = regions.subspan(count);
  }
  return std::nullopt;
}

}  // namespace nybl::core
