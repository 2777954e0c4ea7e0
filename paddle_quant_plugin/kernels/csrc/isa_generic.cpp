// The kernels for any CPU: correct, and several times slower than the others.
#include "kernels.h"

extern const Kernels generic_kernels = {"generic", run_matmul, run_look_up, run_normalize, run_sample, run_blocks};
