// AVX-512 with VNNI.
#if defined(__x86_64__)
#include "prelude.h"

PQ_BEGIN_TARGET("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
namespace {
#include "x86_512.h"

PQ_INLINE Ints dot8(Ints sums, Ints codes, Ints inputs) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)inputs);
}
PQ_INLINE Ints dot4(Ints sums, Ints codes, Ints inputs) { return dot8(sums, codes, inputs); }
PQ_INLINE Ints finish_dot4(Ints sums) { return sums; }

#include "kernels.h"
}  // namespace
PQ_END_TARGET

extern const Kernels avx512_vnni_kernels = {"avx512_vnni", run_matmul, run_blocks};
#endif
