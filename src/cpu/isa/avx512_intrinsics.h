// The processor's instructions or, to test their kernels on any host, a model of them.
#pragma once

#ifdef NYBL_CPU_SIMDE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#include "tests/cpu/matrix_model.h"
#else
#include <immintrin.h>

#include "cpu/isa/matrix_instructions.h"
#endif
