// Scalar arithmetic and control flow.

#include <algorithm>
#include <functional>

#include "emulator/wave.h"

namespace nybl::emulator {
namespace {

using u32 = std::uint32_t;
using u64 = std::uint64_t;
using i32 = std::int32_t;
using In = const Instruction&;

template <class T>
T get(const Wave& wave, const Operand& operand) {
  return sizeof(T) == 8 ? wave.scalar64(operand) : wave.scalar(operand);
}

/// The 16-bit immediate of the `k` forms.
template <class T>
T immediate(In in) {
  return std::is_signed_v<T> ? static_cast<std::int16_t>(in[1].value) : in[1].value & 0xFFFF;
}

constexpr auto and_not = [](auto a, auto b) { return a & ~b; };

/// SCC tells whether the result is not zero.
template <class T, auto Op>
void logic(Wave& wave, In in) {
  const T result = Op(get<T>(wave, in[1]), get<T>(wave, in[2]));
  wave.set(in[0], result);
  wave.scc = result != 0;
}

template <class T, bool Left>
void shift(Wave& wave, In in) {
  const T value = get<T>(wave, in[1]);
  const u32 by = wave.scalar(in[2]) % (8 * sizeof(T));
  const T result = Left ? value << by : value >> by;
  wave.set(in[0], result);
  wave.scc = result != 0;
}

/// SCC tells whether the result does not fit: a carry if `T` is unsigned, else an overflow.
template <class T>
void set_sum(Wave& wave, const Operand& target, std::int64_t sum) {
  wave.set(target, sum);
  wave.scc = sum != static_cast<T>(sum);
}

template <class T, int Sign, bool WithCarry = false>
void add(Wave& wave, In in) {
  const std::int64_t addend = std::int64_t{get<T>(wave, in[2])} + (WithCarry && wave.scc ? 1 : 0);
  set_sum<T>(wave, in[0], get<T>(wave, in[1]) + Sign * addend);
}

template <int Shift>
void multiply(Wave& wave, In in) {
  wave.set(in[0], u64{wave.scalar(in[1])} * wave.scalar(in[2]) >> Shift);
}

template <class T, class Compare>
void compare(Wave& wave, In in) {
  wave.scc = Compare{}(get<T>(wave, in[0]), get<T>(wave, in[1]));
}

template <class T, class Compare>
void compare_immediate(Wave& wave, In in) {
  wave.scc = Compare{}(get<T>(wave, in[0]), immediate<T>(in));
}

template <class Compare>
void add_comparisons(InstructionSet& set, const std::string& name) {
  set["s_cmp_" + name + "_i32"] = {compare<i32, Compare>};
  set["s_cmp_" + name + "_u32"] = {compare<u32, Compare>};
  set["s_cmp_" + name + "_u64"] = {compare<u64, Compare>};
  set["s_cmpk_" + name + "_i32"] = {compare_immediate<i32, Compare>};
  set["s_cmpk_" + name + "_u32"] = {compare_immediate<u32, Compare>};
}

template <class T>
void move(Wave& wave, In in) {
  wave.set(in[0], get<T>(wave, in[1]));
}

template <class T>
void select(Wave& wave, In in) {
  wave.set(in[0], get<T>(wave, in[wave.scc ? 1 : 2]));
}

template <class T>
void minimum(Wave& wave, In in) {
  wave.scc = get<T>(wave, in[1]) < get<T>(wave, in[2]);
  select<u32>(wave, in);
}

/// The last operand has the field's offset in bits 0 to 4, and its width in bits 16 to 22.
template <class T>
void extract_field(Wave& wave, In in) {
  const u32 field = wave.scalar(in[2]);
  const T result = bit_field(get<T>(wave, in[1]), field % 32, field >> 16 & 0x7F);
  wave.set(in[0], result);
  wave.scc = result != 0;
}

template <u32 Bit>
void compare_bit(Wave& wave, In in) {
  wave.scc = (wave.scalar(in[0]) >> wave.scalar(in[1]) % 32 & 1) == Bit;
}

template <int Shift>
void shift_and_add(Wave& wave, In in) {
  set_sum<u32>(wave, in[0], (std::int64_t{wave.scalar(in[1])} << Shift) + wave.scalar(in[2]));
}

void invert(Wave& wave, In in) {
  const u32 result = ~wave.scalar(in[1]);
  wave.set(in[0], result);
  wave.scc = result != 0;
}

template <auto Op>
void save_exec(Wave& wave, In in) {
  const u64 result = Op(wave.scalar64(in[1]), wave.exec());
  wave.set(in[0], wave.exec());
  wave.set(kExec, result);
  wave.scc = result != 0;
}

void branch_if(bool taken, Wave& wave, In in) {
  if (taken) wave.target = in.address + 4 + 4 * static_cast<std::int16_t>(in[0].value);
}

void wait(Wave& wave, In in) {
  constexpr std::int64_t kAny = 1 << 30;
  wave.wait(Queue::vector_memory, in.modifier("vmcnt", kAny));
  wave.wait(Queue::lds, in.modifier("lgkmcnt", kAny));
  wave.wait(Queue::scalar_memory, in.modifier("lgkmcnt", kAny));
}

void end(Wave& wave, In /*in*/) {
  // It could land in the LDS of the next workgroup.
  if (wave.copies_in_flight != 0) throw Fault("the wave ends with a copy to LDS in flight");
  wave.state = Wave::State::ended;
}

}  // namespace

InstructionSet scalar_instructions() {
  InstructionSet set{
      {"s_mov_b32", {move<u32>}},
      {"s_mov_b64", {move<u64>}},
      {"s_movk_i32", {[](Wave& w, In in) { w.set(in[0], immediate<i32>(in)); }}},
      {"s_cselect_b32", {select<u32>}},
      {"s_cselect_b64", {select<u64>}},
      {"s_brev_b32", {[](Wave& w, In in) { w.set(in[0], reverse_bits(w.scalar(in[1]))); }}},
      {"s_min_u32", {minimum<u32>}},
      {"s_min_i32", {minimum<i32>}},
      {"s_bfe_u32", {extract_field<u32>}},
      {"s_bfe_i32", {extract_field<i32>}},
      {"s_bitcmp0_b32", {compare_bit<0>}},
      {"s_bitcmp1_b32", {compare_bit<1>}},

      {"s_add_i32", {add<i32, 1>}},
      {"s_add_u32", {add<u32, 1>}},
      {"s_addc_u32", {add<u32, 1, true>}},
      {"s_sub_i32", {add<i32, -1>}},
      {"s_sub_u32", {add<u32, -1>}},
      {"s_subb_u32", {add<u32, -1, true>}},
      {"s_lshl4_add_u32", {shift_and_add<4>}},
      {"s_addk_i32", {[](Wave& w, In in) {
         set_sum<i32>(w, in[0], std::int64_t{get<i32>(w, in[0])} + immediate<i32>(in));
       }}},
      {"s_mul_i32", {multiply<0>}},
      {"s_mul_hi_u32", {multiply<32>}},
      {"s_mulk_i32", {[](Wave& w, In in) { w.set(in[0], w.scalar(in[0]) * immediate<i32>(in)); }}},

      {"s_not_b32", {invert}},
      {"s_and_b32", {logic<u32, std::bit_and{}>}},
      {"s_and_b64", {logic<u64, std::bit_and{}>}},
      {"s_andn2_b64", {logic<u64, and_not>}},
      {"s_or_b32", {logic<u32, std::bit_or{}>}},
      {"s_or_b64", {logic<u64, std::bit_or{}>}},
      {"s_xor_b64", {logic<u64, std::bit_xor{}>}},
      {"s_lshl_b32", {shift<u32, true>}},
      {"s_lshl_b64", {shift<u64, true>}},
      {"s_lshr_b32", {shift<u32, false>}},
      {"s_and_saveexec_b64", {save_exec<std::bit_and{}>}},
      {"s_or_saveexec_b64", {save_exec<std::bit_or{}>}},
      {"s_andn2_saveexec_b64", {save_exec<and_not>}},

      {"s_branch", {[](Wave& w, In in) { branch_if(true, w, in); }}},
      {"s_cbranch_scc0", {[](Wave& w, In in) { branch_if(!w.scc, w, in); }}},
      {"s_cbranch_scc1", {[](Wave& w, In in) { branch_if(w.scc, w, in); }}},
      {"s_cbranch_vccz", {[](Wave& w, In in) { branch_if(w.scalar64(kVcc) == 0, w, in); }}},
      {"s_cbranch_vccnz", {[](Wave& w, In in) { branch_if(w.scalar64(kVcc) != 0, w, in); }}},
      {"s_cbranch_execz", {[](Wave& w, In in) { branch_if(w.exec() == 0, w, in); }}},
      {"s_cbranch_execnz", {[](Wave& w, In in) { branch_if(w.exec() != 0, w, in); }}},
      {"s_waitcnt", {wait, {"vmcnt", "lgkmcnt"}}},
      {"s_barrier", {[](Wave& w, In) { w.state = Wave::State::at_barrier; }}},
      {"s_endpgm", {end}},
      // These change only the timing.
      {"s_nop", {[](Wave&, In) {}}},
      {"s_setprio", {[](Wave&, In) {}}},
  };
  add_comparisons<std::equal_to<>>(set, "eq");
  add_comparisons<std::not_equal_to<>>(set, "lg");
  add_comparisons<std::less<>>(set, "lt");
  add_comparisons<std::greater<>>(set, "gt");
  add_comparisons<std::greater_equal<>>(set, "ge");
  return set;
}

}  // namespace nybl::emulator
