// The kernels for AVX-512 with VNNI.
#if defined(__x86_64__)
#define PQ_ISA_AVX512_VNNI
#include "kernels.h"

extern const Kernels avx512_vnni_kernels = {"avx512_vnni", run_matmul, run_look_up,
                                            run_normalize, run_sample, run_blocks};
#endif
