// The kernels for AVX2.
#if defined(__x86_64__)
#define PQ_ISA_AVX2
#include "kernels.h"

extern const Kernels avx2_kernels = {"avx2", run_matmul, run_look_up, run_normalize, run_sample, run_blocks};
#endif
