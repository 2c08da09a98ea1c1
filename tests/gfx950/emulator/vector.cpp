// Arithmetic on every lane.

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <tuple>

#include "emulator/wave.h"
#include "support/floats.h"

namespace nybl::emulator {
namespace {

using u16 = std::uint16_t;
using u32 = std::uint32_t;
using i32 = std::int32_t;
using u64 = std::uint64_t;
using In = const Instruction&;

template <class T>
auto get(const Wave& wave, const Operand& operand) {
  if constexpr (sizeof(T) == 8) {
    return wave.vector64(operand);
  } else if constexpr (sizeof(T) == 2) {
    Lanes<T> low_halves;
    std::ranges::copy(wave.vector(operand), low_halves.begin());
    return low_halves;
  } else {
    return std::bit_cast<Lanes<T>>(wave.vector(operand));
  }
}

u32 bits(float value) { return std::bit_cast<u32>(value); }

/// Fills operand 0 from the next ones, which are read as the types of `op`'s parameters.
template <class Result, class... Sources>
void apply(Wave& wave, In in, Result (*op)(Sources...)) {
  int last = 0;
  const auto next = [&]() -> const Operand& { return in[++last]; };
  const std::tuple sources{get<Sources>(wave, next())...};  // Braces evaluate in order.
  Lanes<u64> results;
  for (int lane = 0; lane < kLanes; ++lane) {
    results[lane] = std::apply([&](const auto&... each) { return op(each[lane]...); }, sources);
  }
  wave.set(in[0], results);
}

template <class Op>
Definition lanewise(Op /*op*/) {
  return {[](Wave& wave, In in) { apply(wave, in, +Op{}); }};
}

/// Lanes that are not active get 0.
template <class T, class Compare>
void compare(Wave& wave, In in) {
  const auto a = get<T>(wave, in[1]);
  const auto b = get<T>(wave, in[2]);
  u64 mask = 0;
  wave.for_active_lanes([&](int lane) { mask |= u64{Compare{}(a[lane], b[lane])} << lane; });
  wave.set(in[0], mask);
}

template <class Compare>
void add_comparisons(InstructionSet& set, const std::string& name) {
  set["v_cmp_" + name + "_u16"] = {compare<u16, Compare>};
  set["v_cmp_" + name + "_i32"] = {compare<std::int32_t, Compare>};
  set["v_cmp_" + name + "_u32"] = {compare<u32, Compare>};
  set["v_cmp_" + name + "_u64"] = {compare<u64, Compare>};
}

void select(Wave& wave, In in) {
  const std::array choices{wave.vector(in[1]), wave.vector(in[2])};
  const u64 mask = wave.scalar64(in[3]);
  Lanes<u64> results;
  for (int lane = 0; lane < kLanes; ++lane) results[lane] = choices[mask >> lane & 1][lane];
  wave.set(in[0], results);
}

void read_first_lane(Wave& wave, In in) {
  wave.set(in[0], wave.vector(in[1])[std::countr_zero(wave.exec()) % kLanes]);
}

void multiply_add_wide(Wave& wave, In in) {
  const auto a = wave.vector(in[2]);
  const auto b = wave.vector(in[3]);
  auto sums = wave.vector64(in[4]);
  u64 carries = 0;
  wave.for_active_lanes([&](int lane) {
    const u64 product = u64{a[lane]} * b[lane];
    sums[lane] += product;
    carries |= u64{sums[lane] < product} << lane;
  });
  wave.set(in[0], sums);
  wave.set(in[1], carries);
}

void add_with_carry_out(Wave& wave, In in) {
  const auto a = wave.vector(in[2]);
  const auto b = wave.vector(in[3]);
  Lanes<u64> sums{};
  u64 carries = 0;
  wave.for_active_lanes([&](int lane) {
    sums[lane] = u64{a[lane]} + b[lane];
    carries |= sums[lane] >> 32 << lane;
  });
  wave.set(in[0], sums);
  wave.set(in[1], carries);
}

void subtract(Wave& wave, In in) {
  const auto wrapping = [](u32 a, u32 b) { return a - b; };
  const auto clamped = [](u32 a, u32 b) { return a - std::min(a, b); };
  apply(wave, in, in.modifier("clamp") != 0 ? +clamped : +wrapping);
}

/// The odd rows of 16 lanes of the first register trade places with the even rows of the second.
void swap_rows(Wave& wave, In in) {
  constexpr int kRow = 16;
  if (~wave.exec() != 0) throw Fault("a swap needs every lane");
  const auto a = wave.vector(in[0]);
  const auto b = wave.vector(in[1]);
  Lanes<u64> first;
  Lanes<u64> second;
  for (int lane = 0; lane < kLanes; ++lane) {
    const bool odd = lane / kRow % 2 != 0;
    first[lane] = odd ? b[lane - kRow] : a[lane];
    second[lane] = odd ? b[lane] : a[lane + kRow];
  }
  wave.set(in[0], first);
  wave.set(in[1], second);
}

/// Two floats a lane, for a + b or for a·b + c. `op_sel_hi` says which word of each source the
/// second one takes.
void packed_arithmetic(Wave& wave, In in) {
  Lanes<u64> results{};
  for (int word = 0; word < 2; ++word) {
    std::vector<Lanes<float>> sources;
    for (int i = 1; i < std::ssize(in.operands); ++i) {
      const int taken = word & in.modifier("op_sel_hi", 7) >> (i - 1);
      sources.push_back(std::bit_cast<Lanes<float>>(wave.vector(in[i], taken)));
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      const float a = sources[0][lane];
      const float b = sources[1][lane];
      const float result = sources.size() == 2 ? a + b : std::fma(a, b, sources[2][lane]);
      results[lane] |= u64{bits(result)} << 32 * word;
    }
  }
  wave.set(in[0], results);
}

/// The modifier is a truth table, whose rows are numbered by the bits of a, b and c in that order.
template <class T>
void bit_operation(Wave& wave, In in) {
  const std::array sources{wave.vector(in[1]), wave.vector(in[2]), wave.vector(in[3])};
  Lanes<u64> results{};
  for (int row = 0; row < 8; ++row) {
    if ((in.modifier("bitop3") >> row & 1) == 0) continue;
    for (int lane = 0; lane < kLanes; ++lane) {
      const auto term = [&](int i) {
        return (row >> (2 - i) & 1) != 0 ? sources[i][lane] : ~sources[i][lane];
      };
      results[lane] |= static_cast<T>(term(0) & term(1) & term(2));
    }
  }
  wave.set(in[0], results);
}

u32 pack_pair(DType dtype, float low, float high) {
  std::array<std::uint16_t, 2> halves{};
  support::store(&halves[0], dtype, low);
  support::store(&halves[1], dtype, high);
  return std::bit_cast<u32>(halves);
}

u32 saturate(float value) {
  return value >= 0x1p32F ? ~0U : value > 0 ? static_cast<u32>(value) : 0;
}
u32 product24(u32 a, u32 b) { return (a & 0xFFFFFF) * (b & 0xFFFFFF); }

}  // namespace

InstructionSet vector_instructions() {
  InstructionSet set{
      {"v_mov_b32", lanewise([](u32 a) { return a; })},
      {"v_mov_b64", lanewise([](u64 a) { return a; })},
      {"v_cndmask_b32", {select}},
      {"v_readfirstlane_b32", {read_first_lane}},
      {"v_permlane16_swap_b32", {swap_rows}},

      {"v_add_u32", lanewise([](u32 a, u32 b) { return a + b; })},
      {"v_add3_u32", lanewise([](u32 a, u32 b, u32 c) { return a + b + c; })},
      {"v_add_co_u32", {add_with_carry_out}},
      {"v_sub_u32", {subtract, {"clamp"}}},
      {"v_min_u32", lanewise([](u32 a, u32 b) { return std::min(a, b); })},
      {"v_max_u32", lanewise([](u32 a, u32 b) { return std::max(a, b); })},
      {"v_min3_u32", lanewise([](u32 a, u32 b, u32 c) {
         return std::min({a, b, c});
       })},
      {"v_max3_u32", lanewise([](u32 a, u32 b, u32 c) {
         return std::max({a, b, c});
       })},
      {"v_mul_lo_u32", lanewise([](u32 a, u32 b) { return a * b; })},
      {"v_mul_hi_u32", lanewise([](u32 a, u32 b) { return u64{a} * b >> 32; })},
      {"v_mul_u32_u24", lanewise([](u32 a, u32 b) { return product24(a, b); })},
      {"v_mad_u32_u24", lanewise([](u32 a, u32 b, u32 c) { return product24(a, b) + c; })},
      {"v_mad_u64_u32", {multiply_add_wide}},

      {"v_and_b32", lanewise([](u32 a, u32 b) { return a & b; })},
      {"v_or_b32", lanewise([](u32 a, u32 b) { return a | b; })},
      {"v_xor_b32", lanewise([](u32 a, u32 b) { return a ^ b; })},
      {"v_or3_b32", lanewise([](u32 a, u32 b, u32 c) { return a | b | c; })},
      {"v_and_or_b32", lanewise([](u32 a, u32 b, u32 c) { return (a & b) | c; })},
      {"v_bitop3_b32", {bit_operation<u32>, {"bitop3"}}},
      {"v_bfrev_b32", lanewise([](u32 a) { return reverse_bits(a); })},
      {"v_bfe_u32", lanewise([](u32 a, u32 at, u32 n) { return bit_field(a, at % 32, n % 32); })},
      {"v_bfe_i32", lanewise([](i32 a, u32 at, u32 n) { return bit_field(a, at % 32, n % 32); })},
      {"v_ashrrev_i32", lanewise([](u32 by, i32 a) { return a >> by % 32; })},
      {"v_lshlrev_b32", lanewise([](u32 by, u32 a) { return a << by % 32; })},
      {"v_lshlrev_b64", lanewise([](u32 by, u64 a) { return a << by % 64; })},
      {"v_lshrrev_b32", lanewise([](u32 by, u32 a) { return a >> by % 32; })},
      {"v_lshl_or_b32", lanewise([](u32 a, u32 by, u32 c) { return a << by % 32 | c; })},
      {"v_lshl_add_u32", lanewise([](u32 a, u32 by, u32 c) { return (a << by % 32) + c; })},
      {"v_lshl_add_u64", lanewise([](u64 a, u32 by, u64 c) { return (a << by % 8) + c; })},

      // These clear the high half of their result.
      {"v_add_u16", lanewise([](u16 a, u16 b) -> u16 { return a + b; })},
      {"v_sub_u16", lanewise([](u16 a, u16 b) -> u16 { return a - b; })},
      {"v_mul_lo_u16", lanewise([](u32 a, u32 b) -> u16 { return a * b; })},
      {"v_lshlrev_b16", lanewise([](u16 by, u16 a) -> u16 { return a << by % 16; })},
      {"v_lshrrev_b16", lanewise([](u16 by, u16 a) -> u16 { return a >> by % 16; })},
      {"v_bitop3_b16", {bit_operation<u16>, {"bitop3"}}},

      {"v_mul_f32", lanewise([](float a, float b) { return bits(a * b); })},
      {"v_pk_add_f32", {packed_arithmetic, {"op_sel_hi"}}},
      {"v_pk_fma_f32", {packed_arithmetic, {"op_sel_hi"}}},
      {"v_sub_f32", lanewise([](float a, float b) { return bits(a - b); })},
      {"v_max_f32", lanewise([](float a, float b) { return bits(std::fmax(a, b)); })},
      {"v_ldexp_f32", lanewise([](float a, i32 by) { return bits(std::ldexp(a, by)); })},
      {"v_rcp_iflag_f32", lanewise([](float a) { return bits(1 / a); })},
      {"v_cvt_u32_f32", lanewise([](float a) { return saturate(a); })},
      {"v_cvt_f32_u32", lanewise([](u32 a) { return bits(a); })},
      {"v_cvt_f32_ubyte0", lanewise([](u32 a) { return bits(a & 0xFF); })},
      {"v_cvt_f32_f16", lanewise([](u32 a) { return bits(support::load(&a, DType::f16)); })},
      {"v_cvt_pk_f16_f32", lanewise([](float a, float b) { return pack_pair(DType::f16, a, b); })},
      {"v_cvt_pk_bf16_f32",
       lanewise([](float a, float b) { return pack_pair(DType::bf16, a, b); })},
  };
  add_comparisons<std::equal_to<>>(set, "eq");
  add_comparisons<std::less_equal<>>(set, "le");
  add_comparisons<std::not_equal_to<>>(set, "ne");
  add_comparisons<std::less<>>(set, "lt");
  add_comparisons<std::greater<>>(set, "gt");
  return set;
}

}  // namespace nybl::emulator
