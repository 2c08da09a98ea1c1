#include "host.h"

#include <omp.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <memory>
#include <vector>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#endif

#include "nybl/info.h"

namespace nybl::bench {
namespace {

#if defined(__AVX512VNNI__)
using Ints = __m512i;
Ints dot(Ints sums, Ints a) { return _mm512_dpbusd_epi32(sums, a, a); }
#elif defined(__AVX2__)
using Ints = __m256i;
Ints dot(Ints sums, Ints a) { return _mm256_add_epi16(sums, _mm256_maddubs_epi16(sums, a)); }
#elif defined(__ARM_FEATURE_DOTPROD)
using Ints = int32x4_t;
Ints dot(Ints sums, Ints a) { return vdotq_s32(sums, int8x16_t(a), int8x16_t(a)); }
#else
#define NYBL_NO_DOT
using Ints [[gnu::vector_size(16)]] = int;
#endif
using Floats [[gnu::vector_size(sizeof(Ints))]] = float;

/// Makes the compiler assume that this memory is read and changed.
void expose(void* memory) { asm volatile("" : : "r"(memory) : "memory"); }

/// Of `step`, run on enough independent chains to hide its latency.
template <class Vector, class Step>
Limit vector_limit(const char* name, int products_per_lane, Step step) {
  static constexpr int kChains = 12;
  static constexpr int kSteps = 1 << 18;
  const auto call = [=](int) {
#pragma omp parallel
    {
      Vector memory[kChains + 1] = {};
      expose(memory);
      const Vector operand = memory[kChains];
      Vector chains[kChains];
      for (int c = 0; c < kChains; ++c) chains[c] = memory[c];
      for (int i = 0; i < kSteps; ++i) {
#pragma GCC unroll 12
        for (Vector& chain : chains) chain = step(chain, operand);
      }
      for (int c = 0; c < kChains; ++c) memory[c] = chains[c];
      expose(memory);
    }
  };
  const double ops = 2.0 * products_per_lane * sizeof(Vector) / sizeof(float);
  return {name, ops * kChains * kSteps * omp_get_max_threads(), timed(1, call)};
}

#ifdef __AMX_BF16__
/// On tiles of zeros, which draw the least power. nybl has asked Linux for them.
Limit amx_limit(bool integers) {
  constexpr int kSteps = 1 << 16;
  const auto call = [=](int) {
#pragma omp parallel
    {
      std::array<std::uint8_t, 64> config{1};
      for (std::size_t tile = 0; tile < 8; ++tile) {
        config[16 + 2 * tile] = 64;
        config[48 + tile] = 16;
      }
      expose(config.data());
      _tile_loadconfig(config.data());
      for (int i = 0; integers && i < kSteps; ++i) {
        _tile_dpbssd(0, 4, 6);
        _tile_dpbssd(1, 4, 7);
        _tile_dpbssd(2, 5, 6);
        _tile_dpbssd(3, 5, 7);
      }
      for (int i = 0; !integers && i < kSteps; ++i) {
        _tile_dpbf16ps(0, 4, 6);
        _tile_dpbf16ps(1, 4, 7);
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
      }
      _tile_release();
    }
  };
  return {integers ? "AMX-INT8" : "AMX",
          2.0 * 16 * 16 * (integers ? 64 : 32) * 4 * kSteps * omp_get_max_threads(),
          timed(1, call)};
}
#endif

}  // namespace

std::int64_t cold_bytes() {
  return std::max<std::int64_t>(200'000'000, 2 * sysconf(_SC_LEVEL3_CACHE_SIZE));
}

/// One core reads fastest with a few streams at once; how many depends on the processor.
Limit memory_limit() {
  const std::int64_t lines = cold_bytes() / 64;
  const auto memory = std::make_shared<std::vector<std::uint64_t>>(lines * 8, 1);
  const auto best_of_streams = [=] {
    double best = std::numeric_limits<double>::infinity();
    for (const std::int64_t streams : {1, 2, 4, 8}) {
      const std::uint64_t* words = memory->data();
      const std::int64_t length = lines / streams;
      const double start = omp_get_wtime();
      std::uint64_t total = 0;
#pragma omp parallel for reduction(+ : total)
      for (std::int64_t line = 0; line < length; ++line) {
        for (std::int64_t stream = 0; stream < streams; ++stream) {
          total += words[(stream * length + line) * 8];
        }
      }
      expose(&total);
      best = std::min(best, omp_get_wtime() - start);
    }
    return best;
  };
  return {"memory", 64.0 * static_cast<double>(lines), best_of_streams};
}

std::optional<Limit> arithmetic_limit(const std::string& tier) {
  if (tier == "f32") {
    return vector_limit<Floats>("FP32", 1, [](Floats sum, Floats a) { return sum * a + a; });
  }
#ifdef __AMX_BF16__
  if (backends().front().description.starts_with("amx")) return amx_limit(tier == "int8");
#endif
#ifndef NYBL_NO_DOT
  if (tier == "int8") {
    return vector_limit<Ints>("INT8", 4, [](Ints sums, Ints a) { return dot(sums, a); });
  }
#endif
#ifdef __AVX512BF16__
  if (tier == "bf16") {
    return vector_limit<Floats>("BF16", 2, [](Floats sums, Floats a) {
      return _mm512_dpbf16_ps(sums, __m512bh(a), __m512bh(a));
    });
  }
#endif
  return std::nullopt;
}

}  // namespace nybl::bench
