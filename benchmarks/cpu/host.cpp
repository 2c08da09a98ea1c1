#include "host.h"

#include <omp.h>

#include <algorithm>
#include <cstdint>
#include <limits>
#include <vector>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#endif

#include "contender.h"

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

double best_seconds(const std::function<void(int)>& call) {
  const Contender contender = timed(1, call);
  double best = std::numeric_limits<double>::infinity();
  for (int round = 0; round < 7; ++round) best = std::min(best, contender());
  return best;
}

/// Of `step`, run on enough independent chains to hide its latency.
template <class Vector, class Step>
double steps_per_second(Step step) {
  constexpr int kChains = 12;
  constexpr int kSteps = 1 << 21;
  const double seconds = best_seconds([&](int) {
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
  });
  return double{kChains} * kSteps * omp_get_max_threads() / seconds;
}

/// One core reads fastest with a few streams at once; how many depends on the processor.
double read_bytes_per_second() {
  constexpr std::int64_t kBytes = std::int64_t{1} << 28;
  constexpr std::int64_t kLines = kBytes / 64;
  const std::vector<std::uint64_t> memory(kLines * 8, 1);
  double best = 0;
  for (const std::int64_t streams : {1, 2, 4, 8}) {
    const std::int64_t length = kLines / streams;
    const double seconds = best_seconds([&](int) {
      std::uint64_t total = 0;
#pragma omp parallel for reduction(+ : total)
      for (std::int64_t line = 0; line < length; ++line) {
        for (std::int64_t stream = 0; stream < streams; ++stream) {
          total += memory[(stream * length + line) * 8];
        }
      }
      expose(&total);
    });
    best = std::max(best, kBytes / seconds);
  }
  return best;
}

}  // namespace

Limits measure_limits() {
  Limits limits{.bytes_per_second = read_bytes_per_second()};
  limits.fp32_ops_per_second =
      2.0 * sizeof(Floats) / sizeof(float) *
      steps_per_second<Floats>([](Floats sum, Floats a) { return sum * a + a; });
#ifndef NYBL_NO_DOT
  limits.int8_ops_per_second =
      2.0 * sizeof(Ints) * steps_per_second<Ints>([](Ints sums, Ints a) { return dot(sums, a); });
#endif
  return limits;
}

}  // namespace nybl::bench
