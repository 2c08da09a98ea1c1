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

/// Decodes a strip of `kPanels` in registers. That is too slow to repeat, so one tile has all rows.
template <int kRows, int kPanels>
class Int4Stream {
 public:
  Int4Stream(const Rows<Bf16Block>& x, const Slab& w, float* sums)
      : x_(x), w_(w), sums_(sums), place_(w) {}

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
  using Strip = DotTile<kPanels>;
  static constexpr bool kIsNarrow = kPanels < kSlabPanels;
  static constexpr int kAhead = kLinesAhead * kSlabPanels / kPanels;

  template <class Format>
  using Groups = typename Format::Group[kGroupsAtOnce][kPanels];

  /// Adds the blocks before `end`, or stops at groups that the format leaves and returns false.
  /// Groups are prepared in here: leaving the loop for that costs a tenth in groups of 32.
  template <class Format>
  [[gnu::flatten, gnu::noinline]] bool add(Groups<Format>& groups, int end) {
    Floats tile[kRows][kPanels];
    load_sums<Strip>(sums_, tile);
    // Copies of the members, which any store could change.
    const Slab w = w_;
    const Rows<Bf16Block> x = x_;
    GroupPlace place = place_;
    int block = block_;
    for (; block < end; ++block) {
      if (block >= place.end && place.next(w)) {
        if constexpr (HasFallback<Format>) {
          prefetch_int4_scales<Strip>(w, place.first());
          if (!Format::prepare(w, place.first(), groups)) break;
        }
      }
      add_block<Format>(x.data + block * x.term_stride, w, block, groups[place.offset()], tile);
    }
    store_sums<Strip>(tile, sums_);
    place_ = place;
    block_ = block;
    return block == end;
  }

  template <class Format, class Group>
  NYBL_INLINE static void add_block(const Bf16Block* rows, const Slab& w, int block,
                                    const Group* groups, Floats (&tile)[kRows][kPanels]) {
    Group kept[kPanels];
    NYBL_UNROLL
    for (int v = 0; v < kPanels; ++v) kept[v] = groups[v];
    const std::int64_t line = std::int64_t{block} * Format::kLines;
    const std::int64_t ahead =
        line_offset<Strip>(w.values, line + kAhead, w.blocks * Format::kLines) - line * kLineBytes;
    Panels lines{w.values.data + line * kLineBytes, w.values.stride};
    _Pragma("GCC unroll 1") for (std::int64_t first = 0; first < kPairs; first += Format::kPeriod) {
      prefetch_strip<Strip, kFirstLevel>(lines, ahead);
      if constexpr (kIsNarrow) rows = anew(rows);  // Or each row takes a register.
      NYBL_UNROLL
      for (int pair = 0; pair < Format::kPeriod; ++pair) {
        // Beside the sums of more rows, the registers hold at most one vector of each group.
        const Group* source = kRows > (kIsNarrow ? 9 : 2) ? anew(groups) : kept;
        Words weights[kPanels];
        NYBL_UNROLL
        for (int v = 0; v < kPanels; ++v) {
          Group group = source[v];
          if constexpr (std::is_same_v<Format, SymmetricInt4> && !kIsNarrow)
            group.table[0] = kept[v].table[0];
          weights[v] = in_register(Format::pair(load_line(lines, v, 0), group, pair, 0));
        }
        Strip::add_products(rows, first + pair, weights, tile);
      }
      lines.data += kLineBytes;
    }
  }

  const Rows<Bf16Block>& x_;
  const Slab& w_;
  float* sums_;
  GroupPlace place_;
  int block_ = 0;
};

template <class Format, int kRows = 1>
void multiply_int4(const Rows<Bf16Block>& x, const Slab& w, std::byte* scratch, float* sums) {
  if constexpr (kRows > kStreamRows) {
    multiply_widened<DotProduct, DotProduct, Format, DotProduct::Widened>(x, w, scratch, sums);
  } else if (x.count > kRows) {
    multiply_int4<Format, kRows + 1>(x, w, scratch, sums);
  } else {
    // With zeros a group has more vectors, and only a narrow strip keeps them in registers.
    constexpr int kWideRows = std::is_same_v<Format, SymmetricInt4> ? kStreamTileRows : 2;
    constexpr int kPanels = kRows <= kWideRows ? kSlabPanels : kSlabPanels / 2;
    for (int feature = 0; feature < kSlabFeatures; feature += kPanels * kPanelRows) {
      Int4Stream<kRows, kPanels>(x, strip_of(w, feature), sums + feature).template run<Format>();
    }
  }
}

}  // namespace
}  // namespace nybl::cpu::micro::bf16
