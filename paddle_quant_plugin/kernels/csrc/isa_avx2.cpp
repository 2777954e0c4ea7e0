// AVX2.
#if defined(__x86_64__)
#include "prelude.h"

PQ_BEGIN_TARGET("avx2,fma")
namespace {
#include "x86_256.h"

PQ_INLINE Ints finish_dot4(Ints sums) { return (Ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1)); }

PQ_INLINE Ints dot8(Ints sums, Ints codes, Ints inputs) {
  return sums + finish_dot4((Ints)_mm256_maddubs_epi16((__m256i)codes, (__m256i)inputs));
}

// A whole block fits 16 bits: 16 pairs of at most 15 * 128.
PQ_INLINE Ints dot4(Ints sums, Ints codes, Ints inputs) {
  return (Ints)_mm256_add_epi16((__m256i)sums, _mm256_maddubs_epi16((__m256i)codes, (__m256i)inputs));
}

#include "kernels.h"
}  // namespace
PQ_END_TARGET

extern const Kernels avx2_kernels = {"avx2", run_matmul, run_blocks};
#endif
