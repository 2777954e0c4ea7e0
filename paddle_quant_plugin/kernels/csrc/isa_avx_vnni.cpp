// The kernels for AVX-VNNI.
#if defined(__x86_64__)
#define PQ_ISA_AVX_VNNI
#include "kernels.h"

extern const Kernels avx_vnni_kernels = {"avx_vnni", run_matmul, run_look_up, run_normalize, run_sample, run_blocks};
#endif
