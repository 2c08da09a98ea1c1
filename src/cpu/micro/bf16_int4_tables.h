// INT4 weights with ordinary BF16 scales, as BF16 numbers, by two look-ups and a subtraction.
//
// A code less its zero is a power of two times one of a few significands: 4 without zeros, and 8
// with them. So a feature's group has only that many rounded mantissas, and a table of bytes holds
// those of a panel, as [slot][feature]. The first look-up gives a code's sign, its power of two and
// the number of its significand. The subtraction adds the scale's exponent, and the feature. It
// also turns that number into a slot, by adding how many significands carry into the next exponent:
// just those then overflow their field. The second look-up puts the mantissa in place of both.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cpu/micro/bf16_int4.h"

namespace nybl::cpu::micro::bf16 {

using Eighths [[gnu::vector_size(kLineBytes)]] = std::uint64_t;

/// As a matrix of four by four.
NYBL_INLINE static void transpose_quarters(Words (&rows)[4]) {
  const auto even = [](Words a, Words b) {
    return as<Words>(
        __builtin_shufflevector(as<Eighths>(a), as<Eighths>(b), 0, 1, 4, 5, 8, 9, 12, 13));
  };
  const auto odd = [](Words a, Words b) {
    return as<Words>(
        __builtin_shufflevector(as<Eighths>(a), as<Eighths>(b), 2, 3, 6, 7, 10, 11, 14, 15));
  };
  NYBL_UNROLL
  for (int round = 0; round < 2; ++round) {
    const Words next[] = {even(rows[0], rows[1]), even(rows[2], rows[3]), odd(rows[0], rows[1]),
                          odd(rows[2], rows[3])};
    NYBL_UNROLL
    for (int i = 0; i < 4; ++i) rows[i] = next[i];
  }
}

/// In each quarter, the first or second half of that of `a`, then of that of `b`.
NYBL_INLINE static Words join_eighths(Words a, Words b, int half) {
  return as<Words>(half == 0 ? _mm512_maskz_unpacklo_epi64(0xFF, as<__m512i>(a), as<__m512i>(b))
                             : _mm512_maskz_unpackhi_epi64(0xFF, as<__m512i>(a), as<__m512i>(b)));
}

/// Each byte is looked up in one of two tables of 64. Intel's cores take a step more for one of
/// 128.
NYBL_INLINE static Words look_up_either(const Words (&tables)[2], Words indices,
                                        std::uint64_t in_second) {
  return as<Words>(_mm512_mask_permutexvar_epi8(as<__m512i>(look_up_bytes({tables[0]}, indices)),
                                                in_second, as<__m512i>(indices),
                                                as<__m512i>(tables[1])));
}

namespace {

/// How many bytes a core looks up in one step: 64 on Intel's, and 128 on AMD's.
enum class LookUp : std::uint8_t { narrow, wide };

/// The bits of a weight after the subtraction, from the lowest: feature, slot, then any spare ones.
struct Int4Layout {
  int features;  ///< In one look-up.
  int slots;
  /// Whether the exponent's last bit comes right after the slot. The table then has each mantissa
  /// after either value of it, and the look-up replaces a whole byte, which saves a step.
  bool by_bytes;
};

struct alignas(kLineBytes) Int4Tables {
  static constexpr int kMantissas = 128;
  /// The exponent of a code of 1 before the subtraction. Scales must lie below it.
  static constexpr std::uint32_t kLifted = 250;

  explicit constexpr Int4Tables(Int4Layout layout) {
    const int features = layout.features;
    const int slots = layout.slots;
    const bool by_bytes = layout.by_bytes;
    for (int mantissa = 0; mantissa < kMantissas; ++mantissa) {
      const auto product = [=](int i) {
        const auto exact = static_cast<float>((kMantissas + mantissa) * (slots + i));
        return rounded(exact / static_cast<float>(kMantissas * slots)) - rounded(1);
      };
      int count = 0;
      for (int i = 0; i < slots; ++i) count += product(i) >= kMantissas ? 1 : 0;
      for (int i = 0; i < slots; ++i) {
        mantissas[(i + count) % slots][mantissa] = product(i) % kMantissas;
      }
      carries[mantissa] = (by_bytes ? 0x80 : 0x80 - slots * features) + count * features;
    }
    // Every entry is assigned: GCC 12 may load zeros for a table whose first is left out.
    for (int i = 0; i < kBlockElements; ++i) {
      const int steps = slots == 8 ? (i ^ 16) - 16 : i % 16 - core::int4::kSymmetricZero;
      const std::uint32_t bits = rounded(static_cast<float>(steps)) + ((kLifted - 127) << 7);
      const std::uint32_t power =
          by_bytes ? (bits & 0xFF00U) | (bits & 0x80U) >> 1 : bits & 0xFF80U;
      codes[i] = steps == 0 ? 0 : power + bits % kMantissas * slots / kMantissas * features;
    }
  }

  static constexpr std::uint32_t rounded(float value) {
    const auto bits = __builtin_bit_cast(std::uint32_t, value);
    return (bits + 0x7FFFU + (bits >> 16 & 1U)) >> 16;
  }

  /// By slot, and by the scale's mantissa.
  std::uint8_t mantissas[8][kMantissas] = {};
  /// By the scale's mantissa. They are in the slot's field, with ones in any spare bits above.
  std::uint8_t carries[kMantissas] = {};
  /// By a code, or with zeros by a code less its zero.
  std::uint16_t codes[kBlockElements] = {};
};

template <bool kHasZeros, LookUp kLookUp>
struct Int4ByTable : Decoder<4> {
  using Bytes = Vectors::Bytes;
  using Fallback = Int4WithBf16Scales;

  static constexpr bool kIsWide = kLookUp == LookUp::wide;
  static constexpr bool kByBytes = kIsWide && !kHasZeros;
  static constexpr int kSlots = kHasZeros ? 8 : 4;
  static constexpr int kFeatures = kIsWide ? kPanelRows : kLineBytes / kSlots;
  static constexpr Int4Tables kTables{{kFeatures, kSlots, kByBytes}};
  static constexpr std::uint64_t kLowBytes = 0x5555555555555555U;

  struct Symmetric {
    Halves amounts;
    Words table[kIsWide || kHasZeros ? 2 : 1];
  };
  struct WithZeros : Symmetric {
    Bytes zeros;
  };
  using Group = std::conditional_t<kHasZeros, WithZeros, Symmetric>;

  /// Takes scales that are zero, or positive, normal and below 2^123. Zeros may reach 16, as GPTQ's
  /// do: five bits still hold any code less that.
  template <int kPanels>
  NYBL_INLINE static bool prepare(const Slab& w, int first, Group (*__restrict out)[kPanels]) {
    const int line = first / 2;
    const int next_line = line + 1 < w.scale_lines ? line + 1 : line;
    Halves largest{};
    Bytes largest_zero{};
    _Pragma("GCC unroll 1") for (int panel = 0; panel < kPanels; ++panel) {
      const Words scales[] = {load_words<Vectors>(w.scales, panel, line),
                              load_words<Vectors>(w.scales, panel, next_line)};
      NYBL_UNROLL
      for (const Words two : scales) {
        const Halves above_least = as<Halves>(two) - 0x80;
        largest = as<Halves>(two) == 0 ? largest : above_least > largest ? above_least : largest;
      }
      NYBL_UNROLL
      for (int i = 0; i < kGroupsAtOnce; ++i) {
        out[i][panel].amounts =
            as<Halves>(Vectors::shuffle(amounts_of(scales[i / 2]), twice(i % 2)));
      }
      fill_tables(scales, panel, out);
      if constexpr (kHasZeros) {
        const Words zeros = load_words<Vectors>(w.zeros, panel, first / kWordBytes);
        largest_zero = as<Bytes>(zeros) > largest_zero ? as<Bytes>(zeros) : largest_zero;
        NYBL_UNROLL
        for (int i = 0; i < kGroupsAtOnce; ++i) {
          out[i][panel].zeros = as<Bytes>(Vectors::shuffle(zeros, byte_of_each_word(i)));
        }
      }
    }
    constexpr std::uint16_t kLimit = (Int4Tables::kLifted - 1) << 7;
    return !any(as<Words>(largest >= kLimit) | as<Words>(largest_zero > 16));
  }

  /// A weight of zero comes out subnormal, which the products read as zero.
  static Words pair(Words line, const Group& group, int pair, int /*term*/) {
    Words steps = line >> pair % 4 * 4;
    if constexpr (kHasZeros) {
      const auto codes = as<Bytes>(line >> pair % 2 * 4 & 0x0F0F0F0FU);
      steps = as<Words>(codes - group.zeros) >> pair % 4 / 2 * 8;
    }
    const auto places =
        as<Words>(lower(look_up(load<Halves>(kTables.codes), steps), group.amounts));
    if constexpr (kByBytes) {
      return look_up_bytes(group.table, places, kLowBytes);
    } else if constexpr (kFeatures < kPanelRows) {
      return with_mantissas(places, look_up_either(group.table, places, 0xFFFFFFFF00000000U));
    } else {
      return with_mantissas(places, look_up_bytes(group.table, places));
    }
  }

 private:
  NYBL_INLINE static Words with_mantissas(Words values, Words mantissas) {
    return select_bits(0x7F, mantissas, values);
  }

  NYBL_INLINE static Words by_mantissa(const std::uint8_t* table, Words bytes,
                                       std::uint64_t wanted = ~0ULL) {
    const Words lines[] = {load<Words>(table), load<Words>(table + kLineBytes)};
    if constexpr (kIsWide) return look_up_bytes(lines, bytes, wanted);
    return look_up_either(lines, bytes,
                          _mm512_test_epi8_mask(as<__m512i>(bytes), _mm512_set1_epi8(0x40)));
  }

  /// For both scales of each word. That of a zero, such as padding has, clears any code.
  NYBL_INLINE static Words amounts_of(Words scales) {
    const Words carries = by_mantissa(kTables.carries, scales, kByBytes ? kLowBytes : ~0ULL);
    const Words added =
        kByBytes ? carries | (scales >> 1 & 0x00400040U) : with_mantissas(scales, carries);
    const auto lifted = as<Halves>(((Int4Tables::kLifted << 7) - kLane % kFeatures) * 0x10001U);
    return as<Words>(as<Halves>(scales) == 0 ? ~Halves{} : lifted - as<Halves>(added));
  }

  template <int kPanels>
  NYBL_INLINE static void fill_tables(const Words (&scales)[2], int panel, Group (*out)[kPanels]) {
    // The scales' low bytes, as [group][feature].
    const Words firsts = kLane % 4 * 16 + kLane / 4 % 2 * 2 + kLane / 8 * kLineBytes;
    const Words low_bytes = look_up_bytes(scales, firsts * 0x01010101U + 0x0C080400U);
    Words slots[kSlots];
    NYBL_UNROLL
    for (int i = 0; i < kSlots; ++i) slots[i] = by_mantissa(kTables.mantissas[i], low_bytes);
    NYBL_UNROLL
    for (int part = 0; part < kSlots / 4; ++part) {
      Words table[4];
      NYBL_UNROLL
      for (int i = 0; i < 4; ++i) {
        if constexpr (kFeatures < kPanelRows) {
          table[i] = join_eighths(slots[2 * i], slots[2 * i + 1], part);
        } else {
          table[i] = slots[4 * part + i];
        }
      }
      transpose_quarters(table);
      NYBL_UNROLL
      for (int i = 0; i < kGroupsAtOnce; ++i) {
        out[i][panel].table[part] = table[i];
        if constexpr (kByBytes) out[i][panel].table[1] = table[i] | 0x80808080U;
      }
    }
  }
};

}  // namespace
}  // namespace nybl::cpu::micro::bf16
