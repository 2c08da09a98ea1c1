#include "cpu/select.h"

#include <cstdlib>
#include <string>

#ifdef NYBL_HAS_AVX
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif
#ifdef NYBL_HAS_NEON
#include <sys/auxv.h>
#endif

#include "nybl/error.h"

namespace nybl::cpu {
namespace {

bool always() { return true; }

#if defined(NYBL_CPU_SIMDE)
constexpr auto has_avx512 = always, has_avx512_bf16 = always, has_amx = always;
#elif defined(NYBL_HAS_AVX)
bool has_avx512() {
  return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
}

bool has_avx512_bf16() {
  return has_avx512() && __builtin_cpu_supports("avx512bf16") &&
         __builtin_cpu_supports("avx512vbmi");
}

bool has_amx() {
  constexpr unsigned kNeeded = 0xFU << 22;  // AMX-BF16, AVX-512 FP16, AMX-TILE and AMX-INT8
  unsigned unused = 0;
  unsigned features = 0;
  __get_cpuid_count(7, 0, &unused, &unused, &unused, &features);
  // Linux lends the tiles on request. It refuses before 5.16, or if a signal stack is too small.
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr int kTileData = 18;
  return has_avx512_bf16() && (features & kNeeded) == kNeeded &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

struct Candidate {
  InstructionSet set;
  bool (*runs)();
  bool (*pays)() = always;
};

/// Fastest first.
constexpr Candidate kCandidates[] = {
#ifdef NYBL_HAS_AVX
    {{"amx", &avx512_kernels, &amx_kernels}, has_amx},
    // On Intel's cores a BF16 dot product takes longer than the two multiply-adds that it replaces.
    {{"avx512_bf16", &avx512_kernels, &avx512_bf16_kernels},
     has_avx512_bf16,
     [] { return __builtin_cpu_is("amd") != 0; }},
    {{"avx512", &avx512_kernels}, has_avx512},
    {{"avx2", &avx2_kernels},
     [] { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }},
#endif
#ifdef NYBL_HAS_NEON
    {{"neon", &neon_kernels}, [] { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }},
#endif
    {{"portable", &portable_kernels}, always}};

InstructionSet choose() {
  const char* variable = std::getenv("NYBL_CPU_ISA");
  const std::string wanted = variable != nullptr ? variable : "";
  for (const auto& [set, runs, pays] : kCandidates) {
    if ((wanted.empty() ? pays() : wanted == set.name) && runs()) return set;
  }
  std::string names;
  for (const auto& [set, runs, pays] : kCandidates) {
    if (runs()) names += (names.empty() ? "" : ", ") + std::string(set.name);
  }
  throw Error("NYBL_CPU_ISA: expected an instruction set that this processor has (" + names +
              "), got \"" + wanted + "\"");
}

}  // namespace

const InstructionSet& instruction_set() {
  static const InstructionSet chosen = choose();
  return chosen;
}

}  // namespace nybl::cpu
