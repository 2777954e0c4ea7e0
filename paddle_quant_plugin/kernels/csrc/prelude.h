// What each isa_*.cpp includes before it switches instruction set, so that library code stays portable.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstring>
#include <new>
#include <type_traits>
#include <utility>

#include "api.h"
#include "team.h"

#if defined(PQ_EMULATE)
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#undef _mm512_madd_epi16  // SIMDe 0.7 gives this alias the wrong arguments
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#elif defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define PQ_PRAGMA(text) _Pragma(#text)
#if defined(PQ_EMULATE)
#define PQ_BEGIN_TARGET(features)
#define PQ_END_TARGET
#elif defined(__clang__)
#define PQ_BEGIN_TARGET(features) PQ_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define PQ_END_TARGET PQ_PRAGMA(clang attribute pop)
#else
#define PQ_BEGIN_TARGET(features) PQ_PRAGMA(GCC push_options) PQ_PRAGMA(GCC target(features))
#define PQ_END_TARGET PQ_PRAGMA(GCC pop_options)
#endif

#define PQ_INLINE inline __attribute__((always_inline))
#define PQ_UNROLL _Pragma("GCC unroll 16")

// Stops the compiler from regrouping a chain of integer sums, which spills them to the stack.
#if defined(__x86_64__) && !defined(PQ_EMULATE) && !defined(__clang__)
#define PQ_KEEP_IN_REGISTER(vector) asm("" : "+v"(vector))
#else
#define PQ_KEEP_IN_REGISTER(vector)
#endif
