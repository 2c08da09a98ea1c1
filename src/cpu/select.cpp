#include "cpu/select.h"

#include <cstdlib>
#include <string>
#include <vector>

#ifdef NYBL_HAS_NEON
#include <sys/auxv.h>
#endif

#include "nybl/error.h"

namespace nybl::cpu {
namespace {

/// Fastest first.
std::vector<InstructionSet> runnable_sets() {
  std::vector<InstructionSet> sets;
#if defined(NYBL_CPU_SIMDE)
  sets.push_back({"avx512", &avx512_kernels});
#elif defined(NYBL_HAS_AVX)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni")) {
    sets.push_back({"avx512", &avx512_kernels});
  }
#endif
#ifdef NYBL_HAS_AVX
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    sets.push_back({"avx2", &avx2_kernels});
  }
#endif
#ifdef NYBL_HAS_NEON
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0) sets.push_back({"neon", &neon_kernels});
#endif
  sets.push_back({"portable", &portable_kernels});
  return sets;
}

InstructionSet choose() {
  const std::vector<InstructionSet> sets = runnable_sets();
  const char* variable = std::getenv("NYBL_CPU_ISA");
  const std::string wanted = variable != nullptr ? variable : "";
  std::string names;
  for (const InstructionSet& set : sets) {
    if (wanted.empty() || wanted == set.name) return set;
    names += names.empty() ? "" : ", ";
    names += set.name;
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
