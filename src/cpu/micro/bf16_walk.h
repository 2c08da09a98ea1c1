// Walks along a strip for the BF16 products, and keeps what its blocks share.
#pragma once

#include <cstdint>

#include "cpu/micro/bf16_formats.h"
#include "cpu/micro/int4_group.h"

namespace nybl::cpu::micro::bf16 {
namespace {

/// In place of `common`, such a format has `prepare(w, first, out)`, which does that work for the
/// `kGroupsAtOnce` groups from `first` on, and for each panel.
template <class Format>
concept HasGroups = requires {
  typename Format::Group;
};

/// Such a format's `prepare` returns false to leave those groups to its `Fallback`.
template <class Format>
concept HasFallback = requires {
  typename Format::Fallback;
};

template <class Format, int kPanels>
struct Prepared {
  [[gnu::noinline]] bool fill(const Slab& w, int first) {
    Format::prepare(w, first, groups);
    return true;
  }

  typename Format::Group groups[kGroupsAtOnce][kPanels];
};

template <HasFallback Format, int kPanels>
struct Prepared<Format, kPanels> {
  [[gnu::noinline]] bool fill(const Slab& w, int first) {
    if (Format::prepare(w, first, groups)) [[likely]]
      return true;
    fallback.fill(w, first);
    return false;
  }

  typename Format::Group groups[kGroupsAtOnce][kPanels];
  Prepared<typename Format::Fallback, kPanels> fallback;
};

/// Writes `kPairs` lines for each term of a block.
template <class Format, class Common>
NYBL_INLINE void decode_block(const Panels& values, int panel, int block, const Common common,
                              std::byte* __restrict out) {
  constexpr int kPerLine = kPairs / Format::kLines;
  Words line{};
  NYBL_UNROLL
  for (int pair = 0; pair < kPairs; ++pair) {
    if (pair % kPerLine == 0) {
      line = load_line(values, panel, std::int64_t{block} * Format::kLines + pair / kPerLine);
    }
    NYBL_UNROLL
    for (int term = 0; term < Format::kTerms; ++term) {
      store(out + (term * kPairs + pair) * kLineBytes, Format::pair(line, common, pair, term));
    }
  }
}

/// Decodes consecutive blocks of a strip to memory. `start` comes before the panels of each.
template <class Format, class Strip>
struct BlockDecoder {
  struct Memory {};
  NYBL_INLINE BlockDecoder(const Slab& /*w*/, Memory& /*memory*/) {}
  NYBL_INLINE void start(const Slab& /*w*/, int /*block*/) {}
  NYBL_INLINE void decode(const Slab& w, int panel, int block, std::byte* out) const {
    decode_block<Format>(w.values, panel, block, Format::common(w, panel, block), out);
  }
};

template <HasGroups Format, class Strip>
class BlockDecoder<Format, Strip> {
 public:
  /// Apart, so that the rest can stay in registers.
  struct Memory {
    Slab w;
    Prepared<Format, Strip::kVectors> prepared;
  };

  NYBL_INLINE BlockDecoder(const Slab& w, Memory& memory) : memory_(memory), place_(w) {
    memory.w = w;
  }

  NYBL_INLINE void start(const Slab& w, int block) {
    if (block < place_.end || !place_.next(w)) return;
    prefetch_int4_scales<Strip>(w, place_.first());
    is_taken_ = memory_.prepared.fill(memory_.w, place_.first());
  }

  NYBL_INLINE void decode(const Slab& w, int panel, int block, std::byte* out) const {
    const auto& prepared = memory_.prepared;
    if constexpr (HasFallback<Format>) {
      if (!is_taken_) [[unlikely]] {
        return fall_back(w.values, panel, block, prepared.fallback.groups[place_.offset()][panel],
                         out);
      }
    }
    decode_block<Format>(w.values, panel, block, prepared.groups[place_.offset()][panel], out);
  }

 private:
  template <class Group>
  [[gnu::noinline]] static void fall_back(const Panels values, int panel, int block,
                                          const Group& group, std::byte* out) {
    decode_block<typename Format::Fallback>(values, panel, block, group, out);
  }

  Memory& memory_;
  GroupPlace place_;
  bool is_taken_ = true;
};

}  // namespace
}  // namespace nybl::cpu::micro::bf16
