// AVX-VNNI.
#if defined(__x86_64__)
#include "prelude.h"

PQ_BEGIN_TARGET("avx2,fma,avxvnni")
namespace {
#include "x86_256.h"

PQ_INLINE Ints dot8(Ints sums, Ints codes, Ints inputs) {
  return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)codes, (__m256i)inputs);
}
PQ_INLINE Ints dot4(Ints sums, Ints codes, Ints inputs) { return dot8(sums, codes, inputs); }
PQ_INLINE Ints finish_dot4(Ints sums) { return sums; }

#include "kernels.h"
}  // namespace
PQ_END_TARGET

extern const Kernels avx_vnni_kernels = {"avx_vnni", run_matmul, run_blocks};
#endif
