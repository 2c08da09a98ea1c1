// INT4 weights in AVX-512 BF16's dot products.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cpu/isa/dot_product.h"
#include "cpu/micro/bf16_int4_tables.h"

namespace nybl::cpu::micro::bf16 {
namespace {

using SymmetricInt4 = Int4ByTable<false, LookUp::wide>;
using Int4WithZeros = Int4ByTable<true, LookUp::wide>;

/// The first rows decode weights in registers. That is too slow to repeat, so they leave a copy of
/// a few blocks at a time in the first-level cache, for any other rows.
class Int4Stream {
 public:
  Int4Stream(const Rows<Bf16Block>& x, const Slab& w, std::byte* scratch, float* sums)
      : x_(x), w_(w), copy_(scratch), sums_(sums), place_(w) {}

  template <class Format>
  void run() {
    using Fallback = typename Format::Fallback;
    Groups<Format> groups;
    Groups<Fallback> others;
    while (!add<Format>(groups, w_.blocks)) {
      Fallback::prepare(w_, place_.first(), others);
      add<Fallback>(others, place_.end_of_all(w_));
    }
  }

 private:
  static constexpr int kVectors = DotProduct::kVectors;
  static constexpr int kFirstRows = 4;
  static constexpr std::int64_t kCopyStride = kInt4CopyBytes / kVectors;

  template <class Format>
  using Groups = typename Format::Group[kGroupsAtOnce][kVectors];

  /// Adds the blocks before `end`, or stops at groups that the format leaves and returns false.
  template <class Format, int kRows = 1>
  NYBL_INLINE bool add(Groups<Format>& groups, int end) {
    if (x_.count == kRows) return add_first_rows<Format, kRows, false>(groups, end);
    if constexpr (kRows < kFirstRows) return add<Format, kRows + 1>(groups, end);
    bool is_taken = true;
    while (is_taken && block_ < end) {
      const int begin = block_;
      const int blocks = end - begin < kInt4CopyBlocks ? end - begin : kInt4CopyBlocks;
      is_taken = add_first_rows<Format, kFirstRows, true>(groups, begin + blocks);
      Rows<Bf16Block> rest = x_;
      rest.data += begin * x_.term_stride + kFirstRows;
      rest.count -= kFirstRows;
      multiply_streamed<DotProduct, DotProduct::Widened>(
          rest, {.blocks = block_ - begin, .values = {copy_, kCopyStride}},
          sums_ + std::int64_t{kFirstRows} * kSlabFeatures);
    }
    return is_taken;
  }

  /// Groups are prepared in here: leaving the loop for that costs a tenth in groups of 32.
  template <class Format, int kRows, bool kCopies>
  [[gnu::flatten, gnu::noinline]] bool add_first_rows(Groups<Format>& groups, int end) {
    Floats tile[kRows][kVectors];
    load_sums<DotProduct>(sums_, tile);
    // Copies of the members, which any store could change.
    const Slab w = w_;
    const Rows<Bf16Block> x = x_;
    GroupPlace place = place_;
    int block = block_;
    for (std::byte* copy = copy_; block < end; ++block, copy += std::int64_t{kPairs} * kLineBytes) {
      if (block >= place.end && place.next(w)) {
        if constexpr (HasFallback<Format>) {
          prefetch_int4_scales<DotProduct>(w, place.first());
          if (!Format::prepare(w, place.first(), groups)) break;
        }
      }
      add_block<Format, kCopies>(x.data + block * x.term_stride, w, block, groups[place.offset()],
                                 copy, tile);
    }
    store_sums<DotProduct>(tile, sums_);
    place_ = place;
    block_ = block;
    return block == end;
  }

  template <class Format, bool kCopies, class Group, int kRows>
  NYBL_INLINE static void add_block(const Bf16Block* rows, const Slab& w, int block,
                                    const Group* groups, std::byte* copy,
                                    Floats (&tile)[kRows][kVectors]) {
    Group kept[kVectors];
    NYBL_UNROLL
    for (int v = 0; v < kVectors; ++v) kept[v] = groups[v];
    const std::int64_t line = std::int64_t{block} * Format::kLines;
    const std::int64_t ahead =
        line_offset<DotProduct>(w.values, line + kLinesAhead, w.blocks * Format::kLines) -
        line * kLineBytes;
    Panels lines{w.values.data + line * kLineBytes, w.values.stride};
    _Pragma("GCC unroll 1") for (std::int64_t first = 0; first < kPairs; first += Format::kPeriod) {
      prefetch_strip<DotProduct, kFirstLevel>(lines, ahead);
      NYBL_UNROLL
      for (int pair = 0; pair < Format::kPeriod; ++pair, copy += kLineBytes) {
        // Beside the sums of more rows, the registers hold at most one vector of each group.
        const Group* source = kRows > 2 ? anew(groups) : kept;
        Words weights[kVectors];
        NYBL_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          Group group = source[v];
          if constexpr (std::is_same_v<Format, SymmetricInt4>) group.table[0] = kept[v].table[0];
          weights[v] = in_register(Format::pair(load_line(lines, v, 0), group, pair, 0));
        }
        NYBL_UNROLL
        for (int v = 0; v < (kCopies ? kVectors : 0); ++v)
          store(copy + v * kCopyStride, weights[v]);
        DotProduct::add_products(rows, first + pair, weights, tile);
      }
      lines.data += kLineBytes;
    }
  }

  const Rows<Bf16Block>& x_;
  const Slab& w_;
  std::byte* copy_;
  float* sums_;
  GroupPlace place_;
  int block_ = 0;
};

template <class Format>
void multiply_int4(const Rows<Bf16Block>& x, const Slab& w, std::byte* scratch, float* sums) {
  if (x.count <= kStreamRows) return Int4Stream(x, w, scratch, sums).run<Format>();
  multiply_widened<DotProduct, DotProduct, Format, DotProduct::Widened>(x, w, scratch, sums);
}

}  // namespace
}  // namespace nybl::cpu::micro::bf16
