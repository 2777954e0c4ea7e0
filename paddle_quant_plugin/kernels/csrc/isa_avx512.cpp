// AVX-512 without VNNI.
#if defined(__x86_64__)
#include "prelude.h"

PQ_BEGIN_TARGET("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")
namespace {
#include "x86_512.h"

PQ_INLINE Ints finish_dot4(Ints sums) { return (Ints)_mm512_madd_epi16((__m512i)sums, _mm512_set1_epi16(1)); }

PQ_INLINE Ints dot8(Ints sums, Ints codes, Ints inputs) {
  return sums + finish_dot4((Ints)_mm512_maddubs_epi16((__m512i)codes, (__m512i)inputs));
}

// A whole block fits 16 bits: 16 pairs of at most 15 * 128.
PQ_INLINE Ints dot4(Ints sums, Ints codes, Ints inputs) {
  return (Ints)_mm512_add_epi16((__m512i)sums, _mm512_maddubs_epi16((__m512i)codes, (__m512i)inputs));
}

#include "kernels.h"
}  // namespace
PQ_END_TARGET

extern const Kernels avx512_kernels = {"avx512", run_matmul, run_blocks};
#endif
