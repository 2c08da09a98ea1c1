// wgmma: a warpgroup adds A (64 rows) times Bᵀ (`kWidth` rows) to its accumulators, over 32 bytes
// of K. B is in shared memory; A is there too, or in registers.
#pragma once

#include <cstdint>

#include "hopper/ptx/math.cuh"
#include "hopper/ptx/sync.cuh"

namespace nybl::hopper::ptx {

enum class MmaType { bf16, f16, e4m3, s8 };

/// A descriptor's low word, which counts 16 bytes at a time. MN-major rows hold one k of 64 matrix
/// rows, and the next 64 follow after 64 such rows.
__device__ __forceinline__ std::uint32_t tile_start(const void* tile) {
  constexpr std::uint32_t kNext64Rows = 8192 / 16;
  return (shared_address(tile) & 0x3FFFF) / 16 | kNext64Rows << 16;
}

/// Describes rows of 128 bytes under the 128-byte swizzle.
__device__ __forceinline__ std::uint64_t describe_tile(std::uint32_t start) {
  constexpr std::uint64_t kNext8Rows = 1024 / 16, kSwizzle128 = 1;
  return start | kNext8Rows << 32 | kSwizzle128 << 62;
}

__device__ __forceinline__ std::uint64_t advance_bytes(std::uint64_t tile, std::uint32_t bytes) {
  return (tile & 0xFFFFFFFF00000000U) | (static_cast<std::uint32_t>(tile) + bytes / 16);
}

/// The descriptor of the tile's `step`th slice along K.
template <bool kMnMajor>
__device__ __forceinline__ std::uint64_t advance_k(std::uint64_t tile, int step) {
  return advance_bytes(tile, step * (kMnMajor ? 2048 : 32));
}

/// Comes between ordinary writes to registers and a wgmma that reads them.
__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit_group() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits until at most `kPending` committed groups are in flight.
template <int kPending>
__device__ __forceinline__ void wgmma_wait_group() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// The registers of A that are still in flight when a K loop turns round. ptxas takes them to be
/// live throughout the kernel, so unless its loops share them, a few loops use up all registers.
template <int kCount>
struct LastFragments {
  std::uint32_t values[kCount][4] = {};

  __device__ __forceinline__ void remember(const std::uint32_t (*fragments)[4]) {
#pragma unroll
    for (int i = 0; i < 4 * kCount; ++i) values[i / 4][i % 4] = fragments[i / 4][i % 4];
  }

  /// Stores that never run, but make the loops leave their fragments in one place.
  __device__ __forceinline__ void tie_together(int never_negative) const {
#pragma unroll
    for (const auto& four : values) {
      asm volatile(
          "{ .reg .pred p; setp.lt.s32 p, %0, 0; @p st.shared.v4.b32 [%0], {%1, %2, %3, %4}; }" ::
              "r"(never_negative),
          "r"(four[0]), "r"(four[1]), "r"(four[2]), "r"(four[3]));
    }
  }
};

namespace spelling {

template <MmaType kType>
inline constexpr char kTypes[] = "k16.f32.bf16.bf16";
template <>
inline constexpr char kTypes<MmaType::f16>[] = "k16.f32.f16.f16";
template <>
inline constexpr char kTypes<MmaType::e4m3>[] = "k32.f32.e4m3.e4m3";
template <>
inline constexpr char kTypes<MmaType::s8>[] = "k32.s32.s8.s8";

// What follows the operands: accumulate, the signs of A and B, and which of them is MN-major.
template <MmaType kType, bool kA, bool kB>
inline constexpr char kFlags[] = {'1', ',', '1', ',', '1', ',', '0' + kA, ',', '0' + kB, 0};
template <>
inline constexpr char kFlags<MmaType::e4m3, false, false>[] = "1,1,1";
template <>
inline constexpr char kFlags<MmaType::s8, false, false>[] = "1";

// The same where A is in registers.
template <MmaType kType, bool kB>
inline constexpr char kRegisterFlags[] = {'1', ',', '1', ',', '1', ',', '0' + kB, 0};
template <>
inline constexpr char kRegisterFlags<MmaType::e4m3, false>[] = "1,1,1";

}  // namespace spelling

/// Sum i of a thread is at row 16·warp + lane/4 + 8·(i/2%2), column 8·(i/4) + 2·(lane%4) + i%2.
/// The accumulators are the bits of floats, or of int32 for s8.
template <int kWidth>
struct Wgmma;

// PTX names every register, so the operand lists are built up by the preprocessor.
// clang-format off
#define NYBL_4_ACC(i) "+r"(acc[i]), "+r"(acc[i + 1]), "+r"(acc[i + 2]), "+r"(acc[i + 3])
#define NYBL_8_ACC(i) NYBL_4_ACC(i), NYBL_4_ACC(i + 4)
#define NYBL_ACC_8 NYBL_4_ACC(0)
#define NYBL_ACC_16 NYBL_8_ACC(0)
#define NYBL_ACC_32 NYBL_ACC_16, NYBL_8_ACC(8)
#define NYBL_ACC_48 NYBL_ACC_32, NYBL_8_ACC(16)
#define NYBL_ACC_64 NYBL_ACC_48, NYBL_8_ACC(24)
#define NYBL_ACC_80 NYBL_ACC_64, NYBL_8_ACC(32)
#define NYBL_ACC_96 NYBL_ACC_80, NYBL_8_ACC(40)
#define NYBL_ACC_112 NYBL_ACC_96, NYBL_8_ACC(48)
#define NYBL_ACC_128 NYBL_ACC_112, NYBL_8_ACC(56)
#define NYBL_ACC_144 NYBL_ACC_128, NYBL_8_ACC(64)
#define NYBL_ACC_160 NYBL_ACC_144, NYBL_8_ACC(72)
#define NYBL_ACC_176 NYBL_ACC_160, NYBL_8_ACC(80)
#define NYBL_ACC_192 NYBL_ACC_176, NYBL_8_ACC(88)
#define NYBL_ACC_208 NYBL_ACC_192, NYBL_8_ACC(96)
#define NYBL_ACC_224 NYBL_ACC_208, NYBL_8_ACC(104)
#define NYBL_ACC_240 NYBL_ACC_224, NYBL_8_ACC(112)
#define NYBL_ACC_256 NYBL_ACC_240, NYBL_8_ACC(120)
#define NYBL_NAMES_8 "%0,%1,%2,%3"
#define NYBL_NAMES_16 NYBL_NAMES_8 ",%4,%5,%6,%7"
#define NYBL_NAMES_32 NYBL_NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define NYBL_NAMES_48 NYBL_NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define NYBL_NAMES_64 NYBL_NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define NYBL_NAMES_80 NYBL_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define NYBL_NAMES_96 NYBL_NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define NYBL_NAMES_112 NYBL_NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define NYBL_NAMES_128 NYBL_NAMES_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define NYBL_NAMES_144 NYBL_NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define NYBL_NAMES_160 NYBL_NAMES_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define NYBL_NAMES_176 NYBL_NAMES_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define NYBL_NAMES_192 NYBL_NAMES_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define NYBL_NAMES_208 NYBL_NAMES_192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define NYBL_NAMES_224 NYBL_NAMES_208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define NYBL_NAMES_240 NYBL_NAMES_224 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define NYBL_NAMES_256 NYBL_NAMES_240 ",%120,%121,%122,%123,%124,%125,%126,%127"

// The arguments after `width` number the operands that follow the accumulators.
#define NYBL_DEFINE_WGMMA(width, types, flags, b, a0, a1, a2, a3)                                  \
  template <>                                                                                    \
  struct Wgmma<width> {                                                                            \
    template <MmaType kType, bool kMnMajorA, bool kMnMajorB, int kRegisters>                          \
    static __device__ __forceinline__ void from_shared(                                          \
        std::uint32_t (&acc)[kRegisters], std::uint64_t a_tile, std::uint64_t b_tile) {              \
      asm volatile("wgmma.mma_async.sync.aligned.m64n" #width "%" #types                         \
                   " {" NYBL_NAMES_##width "}, %" #a0 ", %" #b ", %" #flags ";"                  \
                   : NYBL_ACC_##width                                                           \
                   : "C"(spelling::kTypes<kType>),                                               \
                     "C"(spelling::kFlags<kType, kMnMajorA, kMnMajorB>), "l"(b_tile), "l"(a_tile)); \
    }                                                                                            \
    template <MmaType kType, bool kMnMajorB, int kRegisters>                                          \
    static __device__ __forceinline__ void from_registers(                                       \
        std::uint32_t (&acc)[kRegisters], const std::uint32_t (&a)[4], std::uint64_t b_tile) {       \
      asm volatile("wgmma.mma_async.sync.aligned.m64n" #width "%" #types                         \
                   " {" NYBL_NAMES_##width "}, {%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, %" #b   \
                   ", %" #flags ";"                                                              \
                   : NYBL_ACC_##width                                                           \
                   : "C"(spelling::kTypes<kType>),                                               \
                     "C"(spelling::kRegisterFlags<kType, kMnMajorB>), "l"(b_tile), "r"(a[0]),    \
                     "r"(a[1]), "r"(a[2]), "r"(a[3]));                                           \
    }                                                                                            \
  };

NYBL_DEFINE_WGMMA(8, 4, 5, 6, 7, 8, 9, 10)
NYBL_DEFINE_WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
NYBL_DEFINE_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
NYBL_DEFINE_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
NYBL_DEFINE_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
NYBL_DEFINE_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
NYBL_DEFINE_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
NYBL_DEFINE_WGMMA(112, 56, 57, 58, 59, 60, 61, 62)
NYBL_DEFINE_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
NYBL_DEFINE_WGMMA(144, 72, 73, 74, 75, 76, 77, 78)
NYBL_DEFINE_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
NYBL_DEFINE_WGMMA(176, 88, 89, 90, 91, 92, 93, 94)
NYBL_DEFINE_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
NYBL_DEFINE_WGMMA(208, 104, 105, 106, 107, 108, 109, 110)
NYBL_DEFINE_WGMMA(224, 112, 113, 114, 115, 116, 117, 118)
NYBL_DEFINE_WGMMA(240, 120, 121, 122, 123, 124, 125, 126)
NYBL_DEFINE_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on

}  // namespace nybl::hopper::ptx
