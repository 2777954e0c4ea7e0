// The kernels for AVX-512 without VNNI.
#if defined(__x86_64__)
#define PQ_ISA_AVX512
#include "kernels.h"

extern const Kernels avx512_kernels = {"avx512", run_matmul, run_look_up, run_normalize, run_sample, run_blocks};
#endif
